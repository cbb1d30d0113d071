"""A run's status: its outcome, progress, outputs and errors."""

from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec

from chordal.history.cancellation import Cancellation, Cleanup, read_cancellation, read_cleanup
from chordal.history.item_counts import ItemCounts, count_items
from chordal.history.view import RunView
from chordal_shared import values
from chordal_shared.amounts import decode_amounts
from chordal_shared.model.fields import (
    BUDGET,
    ERRORS,
    FAILED_ITEMS,
    HALT,
    PAUSE,
    REPEATED_ERRORS,
    RESULT,
    SPENT,
    TALLIES,
    tally_field,
)
from chordal_shared.model.lifecycle import (
    CANCELLED,
    ENDED,
    FAILED,
    PENDING,
    RUNNING,
    SKIPPED,
    SUCCEEDED,
    UNREACHED,
)
from chordal_shared.model.plan import Graph
from chordal_shared.model.records import Error, Halt, Lineage, RunResult, is_repeated_error

MOST_ERRORS = 100
SUMMARY_FIELDS = (RESULT, PAUSE, HALT, ERRORS, FAILED_ITEMS, *map(tally_field, TALLIES))


class Progress(msgspec.Struct, frozen=True):
    """Counts of operations. `total` grows as loops and subworkflows start."""

    total: int
    done: int
    failed: int
    ready: int
    running: int
    waiting: int
    held: int


class Summary(msgspec.Struct, frozen=True):
    """A run's outcome and counts, which one short read gives whatever its size."""

    outcome: str
    progress: Progress
    errors: int
    result: RunResult | None
    failed_items: int
    """The iterations that failed in loops that `continue` or `break`. A run can succeed with them."""
    cancelling: bool = False
    """Whether it has been cancelled and has not ended yet, since something has to finish first."""

    @property
    def is_at_rest(self) -> bool:
        """Whether it has ended, or can go no further without a person."""
        return self.outcome in ENDED or self.outcome == "held"


class Status(msgspec.Struct, omit_defaults=True):
    """What `chordal status` reports."""

    run: str
    outcome: str
    nodes: dict[str, str]
    outputs: dict[str, Any]
    errors: list[dict[str, Any]]
    """The first hundred failures, handled or not, then the effects that are held, then conflicts."""
    workflow: str
    progress: Progress
    failed_items: int
    evidence: str = ""
    more_errors: int = 0
    repeated_errors: int = 0
    """How many of all its errors only pass on another, from a step to the item that the step is in."""
    loops: list[ItemCounts] = []
    """How far each of the outermost loops has come, in items."""
    waiting_for: list[str] = []
    mixed_code: dict[str, list[str]] = {}
    """Each step of which the run used more than one version, with their code digests."""
    group: str = ""
    """Whose share of the fleet it uses, unless that is its workflow's."""
    cancellation: Cancellation | None = None
    cleanup: Cleanup | None = None
    """For a failed run that left in place something that a compensator covers. A cancellation has its own."""
    lineage: Lineage | None = None
    reused: dict[str, str] = {}
    """The top-level nodes whose results were not made in this run, each with the kind of reuse."""
    budget: dict[str, Decimal] = {}
    spent: dict[str, Decimal] = {}
    """What its steps have charged, with those of the earlier runs of its family."""

    @property
    def cancelling(self) -> bool:
        """Whether it has been cancelled and has not ended yet."""
        return self.cancellation is not None and self.outcome not in ENDED

    def to_json(self) -> dict[str, Any]:
        shown: dict[str, Any] = msgspec.to_builtins(self)
        return shown


class _NodeState(msgspec.Struct, gc=False):
    """As much of an `Operation` as a status needs, which is much quicker to decode."""

    state: str = PENDING
    shown: str | None = None
    reused: str | None = None
    tried: dict[str, str] = {}


_decode_state = msgspec.json.Decoder(_NodeState).decode
_decode_halt = msgspec.json.Decoder(Halt).decode
_decode_result = msgspec.json.Decoder(RunResult).decode


def summarize(texts: Sequence[str | None]) -> Summary:
    """Builds the summary from the texts of `SUMMARY_FIELDS`."""
    result_text, paused, halt, errors, failed_items, *tallies = texts
    *counts, follow_ups = [int(tally) if tally else 0 for tally in tallies]
    progress = Progress(*counts)
    result = _decode_result(result_text) if result_text else None
    moving = progress.ready or progress.running or progress.waiting or follow_ups
    live = "paused" if paused else "held" if progress.held and not moving else "running"
    if result is not None:
        return Summary(result.outcome, progress, int(errors or 0), result, result.failed_items)
    cancelling = halt is not None and _decode_halt(halt).kind == "cancelled"
    return Summary(live, progress, int(errors or 0), None, int(failed_items or 0), cancelling)


def read_status(view: RunView) -> Status:
    graph = view.sparse_program.plan.graphs[0]
    names = [HALT, BUDGET, SPENT, REPEATED_ERRORS, *SUMMARY_FIELDS, *graph.nodes]
    halt_text, budget, spent, repeated, *texts = view.stored_fields(names)
    halt = _decode_halt(halt_text) if halt_text else None
    cancelled = halt is not None and halt.kind == "cancelled"
    summary, node_texts = summarize(texts[: len(SUMMARY_FIELDS)]), texts[len(SUMMARY_FIELDS) :]
    listed = min(summary.errors, MOST_ERRORS)
    return Status(
        run=view.id,
        outcome=summary.outcome,
        nodes=node_states(graph, node_texts),
        outputs=_typed_outputs(view, graph, summary.result),
        errors=[describe_error(error) for error in view.items(ERRORS, Error, listed)] if listed else [],
        workflow=graph.id,
        progress=summary.progress,
        failed_items=summary.failed_items,
        evidence=view.evidence or _evidence_of_live(view, summary),
        more_errors=summary.errors - listed,
        repeated_errors=int(repeated or 0),
        loops=count_items(view, node_texts),
        cancellation=read_cancellation(view, halt) if halt and cancelled else None,
        cleanup=read_cleanup(view) if summary.outcome == "failed" and halt and not cancelled else None,
        group="" if view.head.group == graph.id else view.head.group,
        lineage=view.head.lineage,
        budget=decode_amounts(budget),
        spent=decode_amounts(spent),
        reused={
            node: kind
            for node, text in zip(graph.nodes, node_texts, strict=True)
            if text and '"reused"' in text and (kind := _decode_state(text).reused)
        },
    )


def _evidence_of_live(view: RunView, summary: Summary) -> str:
    if summary.is_at_rest:
        return "completed" if summary.outcome == "succeeded" else "partial"
    if (lineage := view.head.lineage) and lineage.kind != "replay":
        return "resumed"
    progress = summary.progress
    return "executing" if progress.done or progress.failed or progress.running else "planned"


def describe_error(error: Error) -> dict[str, Any]:
    failure = error.failure
    described = {
        "code": failure.code,
        "class": failure.error_class,
        "node": error.node,
        "attempt": error.attempt,
        "message": failure.message,
        "operation": error.operation,
    }
    return {**described, "traceback": failure.traceback} if failure.traceback else described


def without_repeats(
    errors: list[dict[str, Any]], more: int, repeated: int
) -> tuple[list[dict[str, Any]], int]:
    """The errors to show to a person, in which a failed item is one error, and how many more there are."""
    shown = [error for error in errors if not is_repeated_error(error["code"], error["operation"])]
    return shown, more - max(repeated - (len(errors) - len(shown)), 0)


def node_states(graph: Graph, texts: Sequence[str | None]) -> dict[str, str]:
    """The state of each node of a graph, from its record."""
    states = dict.fromkeys(graph.nodes, PENDING)
    unfinished_loops = {}
    for name, text in zip(graph.nodes, texts, strict=True):
        if text is not None:
            record = _decode_state(text)
            states[name] = record.shown or (PENDING if record.state == UNREACHED else record.state)
            if record.state in (RUNNING, CANCELLED, FAILED) and graph.nodes[name].loop:
                unfinished_loops[name] = record
    for name, record in unfinished_loops.items():
        while loop := graph.nodes[name].loop:
            name = loop.body
            states[name] = _state_of_body(record, name, states[name])
    return states


def _state_of_body(loop: _NodeState, body: str, recorded: str) -> str:
    """A body's record stands for its last successful iteration, which misleads unless the loop succeeded."""
    if loop.state == RUNNING:
        return RUNNING
    if recorded not in (SUCCEEDED, SKIPPED):
        return recorded
    return loop.tried.get(body, recorded) if loop.state == FAILED else CANCELLED


def _typed_outputs(view: RunView, graph: Graph, result: RunResult | None) -> dict[str, Any]:
    outputs = view.values(result.outputs if result else None)
    sinks = {graph.outputs[name][0] for name in outputs}
    types = {(sink, port.name): port.type for sink in sinks for port in graph.nodes[sink].inputs}
    for name, value in outputs.items():
        kind = types[graph.outputs[name]]
        if kind and ("date" in kind or "binary" in kind):
            with suppress(ValueError):
                outputs[name] = values.from_json(value, kind)
    return outputs
