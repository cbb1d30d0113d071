"""Deferred tasks, by the time at which each falls due. An `entry` is a task's stored text."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import DeferredTaskGone, Write
from chordal_shared.model.deferred import DeferredEntry
from chordal_shared.model.fields import tally_field

_ENTRIES_AT_ONCE = 2000


def due_at(ledger: Ledger, entries: Sequence[str]) -> list[float | None]:
    """When each falls due, or None if it is not there."""
    scores = ledger.connection.call("ZMSCORE", ledger.keys.timers, *entries) if entries else []
    return [score and float(score) / 1000 for score in scores]


def next_due(ledger: Ledger) -> float | None:
    """When the earliest falls due, if there is any."""
    return ledger.connection.first_time(ledger.keys.timers)


def lag(ledger: Ledger) -> float:
    """By how many seconds the earliest is overdue."""
    # A score of zero means "at once", and says nothing of how long ago that was.
    first = ledger.connection.first_time(ledger.keys.timers, lowest=1)
    return max(ledger.now() - first, 0.0) if first else 0.0


def take_due(ledger: Ledger, most: int) -> list[str]:
    """Those that are due. Other sweepers pass them by for half a lease."""
    write = ledger.write()
    write.take_due(ledger.keys.timers, most, ledger.settings.lease / 2)
    write.allow_when_full()
    return ledger.apply_anyway(write).due


def make_due(ledger: Ledger, entries: Sequence[str], at: float = 0.0) -> None:
    """Leaves them to the sweepers at once, or from that time."""
    score = int(at * 1000)
    for start in range(0, len(entries), _ENTRIES_AT_ONCE):
        scored = (part for entry in entries[start : start + _ENTRIES_AT_ONCE] for part in (score, entry))
        ledger.connection.call_even_if_full("ZADD", ledger.keys.timers, "XX", *scored)


def discard(ledger: Ledger, entries: Sequence[str]) -> None:
    ledger.connection.call("ZREM", ledger.keys.timers, *entries)


def update(write: Write, delays: Mapping[str, float | None]) -> None:
    """Has each entry fall due after its delay in seconds, or cancels it if that is None."""
    by_delay = defaultdict(list)
    for entry, delay in delays.items():
        by_delay[delay].append(entry)
    for delay, entries in by_delay.items():
        if delay is None:
            write.unschedule(write.keys.timers, *entries)
        else:
            write.schedule(write.keys.timers, delay, *entries)


def add_follow_up(write: Write, run_id: str, entry: str) -> None:
    """Defers a task that the writer does next. A sweeper does it if a lease passes first."""
    run = write.key(write.keys.run(run_id)) if run_id else 0
    write.commands.append(("follow_up", run, write.key(write.keys.timers), entry, write.lease_ms))


def finish(write: Write, task: DeferredEntry, run_id: str) -> None:
    """Removes a task that this write carries out. It raises `DeferredTaskGone` if somebody else has."""
    write.require_member(write.keys.timers, task.text, DeferredTaskGone)
    write.command("ZREM", write.keys.timers, task.text)
    if task.is_follow_up and run_id:
        write.command("HINCRBY", write.keys.run(run_id), tally_field("chores"), -1)
