"""Compiles a valid document into the immutable plan. Start at `planner.plan_document`.

A step must cost the same in a run of any size, so the rules never search the graph. The plan answers their
questions beforehand: what each node waits for, which nodes it releases, and what a join cancels.

`planner` validates a document, does the same for each subworkflow that it names, and pins them all in one
plan. `graph` writes one document's nodes, with `joins` and `security` for their parts.

The same documents always give the same bytes. A run id that is submitted again is compared by the plan's
fingerprint, so a change to those bytes, even in their order, is a change of format. The graph's
`fingerprint` is looser: it covers what a document means, however it is laid out.

`outline`, `chords` and `diagrams` describe a finished plan, for `chordal plan`.
"""
