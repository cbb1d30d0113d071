"""The runs that have ended and wait to be sealed."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from chordal_shared.ledger import runs
from chordal_shared.ledger.connection import Script, pairs
from chordal_shared.ledger.ledger import Ledger

_TAKE, _READ = Script("take_ended"), Script("read_ended")
_READ_AT_ONCE = 100


class SealingBacklog(NamedTuple):
    runs: int
    seconds: float
    """How long ago the run that is next in turn ended."""


class SmallRun(NamedTuple):
    """All that Redis has of a run."""

    id: str
    fields: Iterator[tuple[str, str]]
    log: list[str]
    blobs: Iterator[tuple[str, str]]


def backlog(ledger: Ledger) -> SealingBacklog:
    size, first = ledger.connection.batch([("ZCARD", ledger.keys.ended), ("ZRANGE", ledger.keys.ended, 0, 0)])
    ended_at = runs.times(ledger, first[0])[1] if first else None  # Not its score, which `take` moves.
    return SealingBacklog(size, max(ledger.now() - ended_at, 0.0) if ended_at else 0.0)


def count(ledger: Ledger) -> int:
    return int(ledger.connection.call("ZCARD", ledger.keys.ended))


def among(ledger: Ledger, run_ids: Sequence[str]) -> list[str]:
    """Those of the runs that have ended, whether or not they are sealed."""
    reads = [("ZMSCORE", ledger.keys.ended, *run_ids), ("HMGET", ledger.keys.sealed, *run_ids)]
    found = zip(run_ids, *ledger.connection.batch(reads), strict=True)
    return [run_id for run_id, waits, summary in found if waits or summary]


def latest(ledger: Ledger, most: int) -> list[str]:
    return list(ledger.connection.call("ZREVRANGE", ledger.keys.ended, 0, most - 1))


def take(ledger: Ledger, age: float, most: int) -> list[str]:
    """Runs that ended at least `age` seconds ago. Other sealers pass them by for a lease."""
    now = ledger.now()
    until, again = int((now - age) * 1000), int((now + ledger.settings.lease) * 1000)
    return list(ledger.connection.run(_TAKE, (ledger.keys.ended,), until, most, again))


def renew(ledger: Ledger, run_id: str) -> None:
    """Keeps other sealers off the run for another lease."""
    again = int((ledger.now() + ledger.settings.lease) * 1000)
    ledger.connection.call_even_if_full("ZADD", ledger.keys.ended, "XX", again, run_id)


def put_back(ledger: Ledger, run_ids: Sequence[str]) -> None:
    """Makes runs that were taken the next in turn."""
    scored = (part for run_id in run_ids for part in (0, run_id))
    ledger.connection.call_even_if_full("ZADD", ledger.keys.ended, "XX", *scored)


def read_small(ledger: Ledger, run_ids: Sequence[str]) -> Iterator[SmallRun]:
    """Reads those of the runs that are small, each at one instant."""
    keys, done = ledger.keys, 0
    while batch := run_ids[done : done + _READ_AT_ONCE]:
        touched = [
            key(run_id) for run_id in batch for key in (keys.run, keys.log, keys.blobs, keys.live_logs)
        ]
        try:
            answers = ledger.connection.run(_READ, touched)
        except UnicodeError:
            answers = [[]] * len(batch)  # One of them is damaged.
        done += len(answers)
        for run_id, parts in zip(batch, answers, strict=False):
            if parts:
                yield SmallRun(run_id, pairs(parts[0]), parts[1], pairs(parts[2]))


def remove(ledger: Ledger, run_id: str) -> None:
    ledger.connection.call("ZREM", ledger.keys.ended, run_id)


def sizes(ledger: Ledger, run_id: str, plan: str) -> list[int]:
    """How many fields the run has, and how many bytes its compressed plan takes."""
    keys = ledger.keys
    return ledger.connection.batch([("HLEN", keys.run(run_id)), ("HSTRLEN", keys.plan(plan), "plan")])
