"""Which slot ran what, and when, and the same attempts as a list. No answer grows with the run.

Times are in seconds since the first attempt began.
"""

import heapq
from collections import defaultdict
from typing import Any, Literal

import msgspec

from chordal.history.attempts import AttemptSpan
from chordal.history.view import RunView
from chordal.web.chronology import chronology_of
from chordal_shared.model.lifecycle import SUCCEEDED
from chordal_shared.model.operation_id import iteration_of, node_of

Order = Literal["seconds", "-seconds", "start", "-start"]

_MOST_TRACKS = 100
_MOST_BARS = 3000
_MOST_IN_A_TRACK = 300
_NEVER_MERGED = 50
_LEAST_OVERLAP = 0.05
"""In seconds. Quick steps are committed late, so they seem to overlap the step that follows them."""


class Bar(msgspec.Struct, gc=False):
    """`count` attempts, named after the first of them that went wrong, or else the first."""

    operation: str
    attempt: int
    state: str
    start: float
    end: float
    critical: bool
    is_wait: bool
    count: int = 1
    label: str = ""


class _Attempts:
    """A run's attempts at one moment. A wait is among them only if it is on the critical path."""

    def __init__(self, view: RunView, now: float) -> None:
        with chronology_of(view) as known:
            self.critical = set(known.critical_path())
            spans = known.spans()
            self.waits = {name for name in self.critical if known.is_wait(name)}
            self.work = [span for span in spans if not known.is_wait(span.operation)]
            self.reused, self.partial = known.count_reused(), known.partial
        self.path = sorted((span for span in spans if span.operation in self.critical), key=_start)
        # What was cut off by the end of the run does not go on growing.
        self._now = view.times()[1] or now
        self.origin = min(map(_start, self.work + self.path), default=now)

    def end(self, span: AttemptSpan) -> float:
        return span.end or max(self._now, span.start)

    def seconds(self, span: AttemptSpan) -> float:
        return self.end(span) - span.start

    def bar(self, span: AttemptSpan) -> Bar:
        is_critical, is_wait = span.operation in self.critical, span.operation in self.waits
        state = "WAITING" if is_wait and span.end is None else span.state
        times = span.start - self.origin, self.end(span) - self.origin
        return Bar(span.operation, span.number, state, *times, is_critical, is_wait)


def timeline(view: RunView, now: float, since: float, until: float | None) -> dict[str, Any]:
    """The bars between two times. Attempts that are too brief to see at that scale share a bar."""
    found = _Attempts(view, now)
    length = max(map(found.end, found.work + found.path), default=found.origin) - found.origin
    first, last = found.origin + since, found.origin + (length if until is None else until)

    def in_sight(spans: list[AttemptSpan]) -> list[AttemptSpan]:
        return [s for s in spans if (until is None or s.start <= last) and found.end(s) >= first]

    # The tracks are the same at every zoom. If some must be left out, those with the longest attempts stay.
    tracks = _tracks(found)
    kept = heapq.nlargest(_MOST_TRACKS, tracks, lambda track: max(map(found.seconds, tracks[track])))
    most = min(_MOST_BARS // (len(kept) + 1), _MOST_IN_A_TRACK)
    longest = {id(span) for span in heapq.nlargest(_NEVER_MERGED, in_sight(found.work), found.seconds)}

    def bars(spans: list[AttemptSpan]) -> list[Bar]:
        spans = in_sight(spans)
        return _merged(found, spans, (last - first) / most if len(spans) > most else 0, longest)

    return {
        "length": length,
        "path": {"bars": bars(found.path), **_shares(found)},
        "tracks": [
            {"slot": slot, "worker": slot.rpartition(":")[0], "bars": bars(tracks[slot, row])}
            for slot, row in sorted(kept)
        ],
        "other_tracks": len(tracks) - len(kept),
        "reused": found.reused,
        "partial": found.partial,
    }


def attempts(
    view: RunView, now: float, order: Order, search: str, critical: bool, start: int, limit: int
) -> dict[str, Any]:
    """A page of the run's attempts, or of those on its critical path."""
    found, wanted = _Attempts(view, now), search.strip().casefold()
    spans = found.path if critical else found.work
    if wanted:
        spans = [s for s in spans if wanted in f"{s.operation}\n{_label(s.operation)}\n{s.slot}".casefold()]
    first = heapq.nlargest if order.startswith("-") else heapq.nsmallest
    page = first(start + limit, spans, _start if order.endswith("start") else found.seconds)[start:]
    rows = [
        {**msgspec.structs.asdict(found.bar(s)), "slot": None if s.operation in found.waits else s.slot}
        for s in page
    ]
    return {
        "rows": rows,
        "total": len(spans),
        "next": start + limit if start + limit < len(spans) else None,
        "longest": max(map(found.seconds, spans), default=0),
    }


def _start(span: AttemptSpan) -> float:
    return span.start


def _tracks(found: _Attempts) -> dict[tuple[str, int], list[AttemptSpan]]:
    """Sorts the work by slot and row. A slot has more rows than one if its steps overlap."""
    tracks = defaultdict[tuple[str, int], list[AttemptSpan]](list)
    ends = defaultdict[str, list[tuple[float, int]]](list)
    for span in sorted(found.work, key=_start):
        rows, row = ends[span.slot], 0
        if found.seconds(span) > _LEAST_OVERLAP:
            is_free = rows and rows[0][0] <= span.start + _LEAST_OVERLAP
            row = heapq.heappop(rows)[1] if is_free else len(rows)
            heapq.heappush(rows, (found.end(span), row))
        tracks[span.slot, row].append(span)
    return tracks


def _shares(found: _Attempts) -> dict[str, float]:
    """How the critical path's time divides into work, waits, and the gaps between them."""
    shares, reached = {"work": 0.0, "waits": 0.0, "gaps": 0.0}, found.origin
    for span in found.path:
        begun, ended = max(span.start, reached), max(found.end(span), reached)
        shares["gaps"] += begun - reached
        shares["waits" if span.operation in found.waits else "work"] += ended - begun
        reached = ended
    return {**shares, "steps": len({span.operation for span in found.path})}


def _merged(found: _Attempts, spans: list[AttemptSpan], finest: float, longest: set[int]) -> list[Bar]:
    """Lets the attempts that are briefer than `finest`, and begin within that time, share a bar."""
    bars, shared, closes = [], None, 0.0
    for span in spans:
        if found.seconds(span) >= finest or id(span) in longest:
            bars.append(found.bar(span))
            shared = None
        elif shared is None or span.start > closes:
            bars.append(shared := found.bar(span))
            closes = span.start + finest
        else:
            shared.end = max(shared.end, found.end(span) - found.origin)
            shared.count, shared.critical = shared.count + 1, False
            if shared.state == SUCCEEDED != span.state:
                shared.operation, shared.attempt, shared.state = span.operation, span.number, span.state
    for bar in bars:
        bar.label = _label(bar.operation)
    return bars


def _label(operation: str) -> str:
    """An operation's node, and the items that it is for."""
    return node_of(operation) + "".join(f" [{item}]" for item in iteration_of(operation))
