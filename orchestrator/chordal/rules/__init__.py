"""What happens next in a run. A rule reads a snapshot and fills a `Transaction`, which the engine commits.

Start with `transaction`, which explains the design, and then `runner`, which lists the deferred tasks.

    actions       what people and programs do to a run: submit, cancel, signal, decide, resolve
    containment   what follows when a rule raises
    graph/        joins, loops, stopping and compensation
    attempts/     claiming a step, and applying its report
    reuse/        prior results, in a resume, a fork or a replay
    effects/      reconciling an effect that is unknown
    waits         timers, events, conditions and people
    approvals     who may answer a human node, and what a refusal does
    limits/       when an operation takes its permits, and a run's budget
    operations/   how an operation ends, or is retried
    allowances    taking, awaiting and giving back one permit
    iterations    the keys of a loop's items, and the order in which they may start
    inputs, ports, artifacts, digests, graph_index    what an operation reads, and where it is in the plan
"""
