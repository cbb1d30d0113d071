"""Reads how far a run has come, for its page."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from chordal.client.run import Run
from chordal.history.item_counts import ItemCounts, count_items
from chordal.history.status import MOST_ERRORS, Summary, describe_error, node_states, without_repeats
from chordal.history.view import RunView
from chordal_shared.model.fields import ERRORS, REPEATED_ERRORS
from chordal_shared.model.lifecycle import CANCELLED, ENDED, FAILED, RUNNING, SUCCEEDED
from chordal_shared.model.records import Error


class Reached(TypedDict):
    """How far a run has come, in the items of its main loop or else in nodes."""

    unit: Literal["item", "node"]
    done: int
    failed: int
    total: int


def errors_of(view: RunView, summary: Summary) -> tuple[list[dict[str, Any]], int]:
    """The first errors, in which a failed item is one, and how many more there are."""
    if not summary.errors:
        return [], 0
    listed = list(map(describe_error, view.items(ERRORS, Error, min(summary.errors, MOST_ERRORS))))
    return without_repeats(listed, summary.errors - len(listed), view.get(REPEATED_ERRORS, int) or 0)


def read_progress(run: Run) -> dict[str, Any]:
    """Its loops' items, and its own nodes by state wherever the count of operations would mislead.

    That count takes each step of an item for a whole, and what was cancelled or never reached for done.
    """
    summary = run.summary()
    found: dict[str, Any] = {"outcome": summary.outcome, "operations": summary.progress, "cancellation": None}
    if summary.cancelling or summary.outcome in ENDED - {"succeeded"}:
        status = run.status()
        loops = status.loops
        found |= {"nodes": Counter(status.nodes.values()), "cancellation": status.cancellation}
    else:
        loops = run.read(count_items)
        found["nodes"] = run.read(_count_nodes) if loops else None
    return {**found, "loops": loops, "main_loop": _main_loop(loops, summary.outcome)}


def read_reached(run: Run) -> Reached:
    """What the bar on its page shows."""
    found = read_progress(run)
    if loop := found["main_loop"]:
        return Reached(unit="item", done=loop.done, failed=loop.failed, total=loop.total)
    if nodes := found["nodes"]:
        return Reached(unit="node", done=nodes[SUCCEEDED], failed=nodes[FAILED], total=nodes.total())
    counts = found["operations"]
    return Reached(unit="node", done=counts.done, failed=counts.failed, total=counts.total)


def _main_loop(loops: Sequence[ItemCounts], outcome: str) -> ItemCounts | None:
    """The loop that stands for the run: the one with most to do or, once it has succeeded, the longest."""
    if outcome == "succeeded":
        return max(loops, key=lambda loop: loop.total, default=None)
    states = FAILED if outcome in ENDED else RUNNING, CANCELLED
    unfinished = (loop for loop in loops if loop.state in states)
    return max(unfinished, key=lambda loop: loop.total - loop.done, default=None)


def _count_nodes(view: RunView) -> Counter[str]:
    graph = view.sparse_program.plan.graphs[0]
    return Counter(node_states(graph, view.fields(list(graph.nodes))).values())
