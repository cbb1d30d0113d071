"""Reads how far a run has come, for its page."""

from collections import Counter
from typing import Any

from chordal.client.run import Run
from chordal.history.item_counts import count_items
from chordal.history.status import MOST_ERRORS, Summary, describe_error, node_states, without_repeats
from chordal.history.view import RunView
from chordal_shared.model.fields import ERRORS, REPEATED_ERRORS
from chordal_shared.model.lifecycle import ENDED
from chordal_shared.model.records import Error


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
    found = {"outcome": summary.outcome, "operations": summary.progress, "cancellation": None}
    if summary.cancelling or summary.outcome in ENDED - {"succeeded"}:
        status = run.status()
        nodes = Counter(status.nodes.values())
        return {**found, "loops": status.loops, "nodes": nodes, "cancellation": status.cancellation}
    loops = run.read(count_items)
    return {**found, "loops": loops, "nodes": run.read(_count_nodes) if loops else None}


def _count_nodes(view: RunView) -> Counter[str]:
    graph = view.sparse_program.plan.graphs[0]
    return Counter(node_states(graph, view.fields(list(graph.nodes))).values())
