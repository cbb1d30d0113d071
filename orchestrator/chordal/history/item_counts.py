"""How far a run's loops have come, counted in items. The cost does not depend on how many there are.

Only the outermost loops are counted, so an item is one item however many steps or inner loops it has.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import msgspec

from chordal.history.view import RunView
from chordal.rules.graph_index import Scope
from chordal_shared.model import fields
from chordal_shared.model.lifecycle import RUNNING, SETTLED
from chordal_shared.model.operation_id import attempt_id, subworkflow_prefix

_MOST_GRAPHS = _MOST_LOOPS = 100
_RECENT_WRITES = 500
_SHORTEST_STALL = 5.0
_COUNTS = (
    fields.ITERATIONS_STARTED,
    fields.ITERATIONS_ENDED,
    fields.ITEMS_FOLLOWED,
    fields.ITEMS_FAILED,
    fields.ITEMS_CANCELLED,
)


class ItemCounts(msgspec.Struct):
    """The items of one loop's latest attempt. `cancelled` ones were started, or were ready to be."""

    loop: str
    body: str
    state: str
    total: int
    done: int
    failed: int
    cancelled: int
    under_way: int
    seconds_left: float | None = None
    """At the pace of its latest work. None unless it is running and some of that has just ended."""

    @property
    def left(self) -> int:
        return self.total - self.done - self.failed - self.cancelled


class _Record(msgspec.Struct, gc=False):
    state: str = ""
    attempt: int = 0
    length: int = 0


_decode = msgspec.json.Decoder(_Record).decode


def count_items(view: RunView, top_level: Sequence[str | None] | None = None) -> list[ItemCounts]:
    """The loops that have read their lists. `top_level` has the record of each top-level node, if known."""
    loops = list(islice(_loops(view, top_level), _MOST_LOOPS))
    # Chordal 0.1.0, whose runs have no group, did not count a loop's failures.
    if not loops or not view.head.group:
        return []
    attempts = [attempt_id(loop, record.attempt) for loop, _, record in loops]
    counts = [
        ItemCounts(loop, body, record.state, record.length, *numbers)
        for (loop, body, record), numbers in zip(loops, read_counts(view, attempts), strict=True)
    ]
    running = [(one, attempt) for one, attempt in zip(counts, attempts, strict=True) if one.state == RUNNING]
    if running:
        _estimate(view, running)
    return counts


def read_counts(view: RunView, attempts: Sequence[str]) -> Iterator[tuple[int, int, int, int]]:
    """For each attempt of a loop, how many items are done, have failed, were cancelled and are under way."""
    numbers = (int(text or 0) for text in view.fields([name + one for one in attempts for name in _COUNTS]))
    for _ in attempts:
        started, ended, followed, failed, cancelled = islice(numbers, len(_COUNTS))
        yield ended + followed - failed - cancelled, failed, cancelled, started - ended


def _loops(view: RunView, top_level: Sequence[str | None] | None) -> Iterator[tuple[str, str, _Record]]:
    program = view.sparse_program
    has_subworkflows = len(program.plan.graphs) > 1
    scopes: list[Scope] = [program.root]
    for scope in islice(scopes, _MOST_GRAPHS):
        names, texts = list(scope.nodes), None if scope.prefix else top_level
        if texts is None:
            names = [name for name, node in scope.nodes.items() if node.loop or node.subworkflow]
            texts = view.fields([scope.prefix + name for name in names]) if names else []
        for name, text in zip(names, texts, strict=True):
            if text is None or not (has_subworkflows or '"length"' in text):
                continue
            node, record, operation = scope.nodes[name], _decode(text), scope.prefix + name
            if node.loop and record.length:
                yield operation, node.loop.body, record
            elif node.subworkflow and node.subworkflow.graph is not None and record.attempt:
                scopes.append(program.scope(subworkflow_prefix(attempt_id(operation, record.attempt))))


def _estimate(view: RunView, running: list[tuple[ItemCounts, str]]) -> None:
    """Takes the pace from the end of the log, so that an earlier pause or reused items soon stop counting."""
    tallies = map(fields.tally_field, ("running", "ready", "waiting"))
    paused, halt, *texts = view.fields([fields.PAUSE, fields.HALT, *tallies])
    at_work, *to_come = (int(text or 0) for text in texts)
    if paused or halt or not (at_work or any(to_come)):
        return
    now, events = view.latest_events(_RECENT_WRITES)
    for counts, attempt in running:
        own = [event for event in events if event.operation.startswith(f"{attempt}[")]
        if not own or (not at_work and _has_stalled(now, own[0].time / 1000, own[-1].time / 1000)):
            continue
        ended = [e.operation.partition("]/")[2] for e in own if e.event.partition(">")[2] in SETTLED]
        paces = [(ended.count(counts.body), counts.left)]
        if len(running) == 1:
            paces.append(_by_steps(view, counts, ended))
        # Items say too much if many are half done, and steps do if some will be passed over.
        if spans := [left / done for done, left in paces if done]:
            counts.seconds_left = round(max(now - own[0].time / 1000, 0.0) * min(spans), 1)


def _has_stalled(now: float, first: float, last: float) -> bool:
    """Whether it has been silent for longer than its latest work took, as when a person is waited for."""
    return now - last > max(last - first, _SHORTEST_STALL)


def _by_steps(view: RunView, counts: ItemCounts, ended: list[str]) -> tuple[int, int]:
    """How many steps of items that have several have just ended, and how many are left."""
    program = view.sparse_program
    child = program.locate(counts.loop).scope.nodes[counts.body].subworkflow
    if child is None or child.graph is None:
        return 0, 0
    nodes = program.plan.graphs[child.graph].nodes.values()
    steps = {f"{counts.body}/{node.id}" for node in nodes if node.impl}
    done = sum(operation in steps for operation in ended)
    tallies = view.fields([fields.tally_field(name) for name in ("total", "done", "failed")])
    total, *settled = (int(text or 0) for text in tallies)
    # Each item also has its body and its sinks to settle, which take no time.
    instant = counts.left + counts.under_way * sum(node.type == "sink" for node in nodes)
    not_started = counts.left - counts.under_way
    return done, max(total - sum(settled) - instant, counts.under_way) + not_started * len(steps)
