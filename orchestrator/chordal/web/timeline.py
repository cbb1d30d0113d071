"""Which slot ran what, and when. Attempts too brief to see are merged, so the answer stays small."""

from collections import defaultdict
from itertools import islice
from typing import Any

import msgspec

from chordal.history.attempts import AttemptSpan, attempt_spans
from chordal.history.view import RunView
from chordal.web.drawing import drawn_plan

_MOST_ATTEMPTS = 250_000
_MOST_SLOTS = 64
_MOST_BARS = 2500


class Bar(msgspec.Struct, gc=False):
    """`count` attempts, named after the first of them that went wrong, or else the first."""

    operation: str
    attempt: int
    state: str
    start: float
    end: float
    count: int = 1


def timeline(view: RunView, now: float) -> dict[str, Any]:
    plan, attempts = drawn_plan(view), list(islice(attempt_spans(view), _MOST_ATTEMPTS))
    by_slot = defaultdict(list)
    for attempt in sorted(attempts, key=lambda attempt: attempt.start):
        if plan.node(attempt.operation).impl:
            by_slot[attempt.slot].append(attempt)
    slots = sorted(sorted(by_slot, key=lambda slot: -len(by_slot[slot]))[:_MOST_SLOTS])
    start = min((by_slot[slot][0].start for slot in slots), default=now)
    end = max((attempt.end or now for slot in slots for attempt in by_slot[slot]), default=now)
    most = _MOST_BARS // max(len(slots), 1)
    rows = [
        {"slot": slot, "bars": _bars(by_slot[slot], now, (end - start) / most * (len(by_slot[slot]) > most))}
        for slot in slots
    ]
    partial = len(attempts) == _MOST_ATTEMPTS or len(by_slot) > _MOST_SLOTS
    return {"start": start, "end": end, "lanes": rows, "partial": partial}


def _bars(attempts: list[AttemptSpan], now: float, finest: float) -> list[Bar]:
    bars: list[Bar] = []
    for span in attempts:
        end = span.end or now
        if not bars or not finest or span.start - bars[-1].start > finest:
            bars.append(Bar(span.operation, span.number, span.state, span.start, end))
            continue
        bar = bars[-1]
        bar.end, bar.count = max(bar.end, end), bar.count + 1
        if bar.state == "SUCCEEDED" != span.state:
            bar.operation, bar.attempt, bar.state = span.operation, span.number, span.state
    return bars
