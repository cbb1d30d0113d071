"""What Redis keeps of each sealed run."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec

from chordal_shared.ledger.connection import Script
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Restored, Stale, Write
from chordal_shared.model.records import Sealed

_DROP = Script("drop")
decode = msgspec.json.Decoder(Sealed).decode
DropAnswer = Literal["changed", "dropped", "sealed already"]
_ANSWERS: tuple[DropAnswer, ...] = ("changed", "dropped", "sealed already")
_DROPPED_AT_ONCE = 250


class Dropping(NamedTuple):
    """A run whose first `log_length` writes are durable in the store."""

    run: str
    plan: str
    log_length: int
    summary: Sealed


def exists(ledger: Ledger, run_id: str) -> bool:
    return bool(ledger.connection.call("HEXISTS", ledger.keys.sealed, run_id))


def read(ledger: Ledger, run_ids: Sequence[str]) -> dict[str, Sealed]:
    """The summaries of those runs that have one."""
    texts = ledger.fields(ledger.keys.sealed, run_ids)
    return {run_id: decode(text) for run_id, text in zip(run_ids, texts, strict=True) if text}


def run_ids(ledger: Ledger) -> Iterator[str]:
    return (run_id.decode() for run_id, _ in ledger.connection.scan_hash(ledger.keys.sealed))


def in_packs(ledger: Ledger, names: Collection[str]) -> list[str]:
    """The runs whose summaries name one of those packs. It reads every summary."""
    ends = tuple(msgspec.json.encode(name) + b"]" for name in names)
    found = ledger.connection.scan_hash(ledger.keys.sealed) if ends else ()
    return [run_id.decode() for run_id, text in found if text.endswith(ends)]


def replace_runs(ledger: Ledger, runs: Sequence[Dropping]) -> list[DropAnswer]:
    """Drops live runs and keeps their summaries. One has `changed` if its log has grown."""
    keys, answers = ledger.keys, []
    own = keys.run, keys.log, keys.blobs, keys.completion, keys.live_logs
    for first in range(0, len(runs), _DROPPED_AT_ONCE):
        touched: list[str] = [keys.ended, keys.sealed]
        arguments: list[object] = []
        for run_id, plan, log_length, summary in runs[first : first + _DROPPED_AT_ONCE]:
            touched += [*(key(run_id) for key in own), keys.plan(plan)]
            arguments += [run_id, log_length, msgspec.json.encode(summary)]
        answers += ledger.connection.run(_DROP, touched, *arguments)
    return [_ANSWERS[answer] for answer in answers]


def has_read_packs(ledger: Ledger) -> bool:
    """Whether every run in the store's packs has been given a summary since the ledger was last restored."""
    epoch, read_in = ledger.fields(ledger.keys.fleet, ("epoch", "packs-read"))
    return bool(read_in == (epoch or "0"))


def note_packs_read(ledger: Ledger) -> None:
    ledger.connection.call_even_if_full("HSET", ledger.keys.fleet, "packs-read", ledger.epoch)


def reinstate(write: Write, run_id: str, summary: Sealed, submitted: float) -> None:
    """Lists a sealed run that only the store remembered."""
    write.set_fields(write.keys.sealed, {run_id: msgspec.json.encode(summary).decode()})
    write.command("ZADD", write.keys.unsorted, round(submitted * 1000), run_id)


def update(ledger: Ledger, run_ids: Sequence[str], change: Callable[[Sealed], Sealed]) -> None:
    """Applies `change` to the summary of each run that has one, and again if somebody else wrote first."""
    key = ledger.keys.sealed
    while True:
        texts = {run: text for run, text in zip(run_ids, ledger.fields(key, run_ids), strict=True) if text}
        changed = {run: new for run, text in texts.items() if (new := change(decode(text))) != decode(text)}
        if not changed:
            return
        write = ledger.write()
        write.require_same(key, {run: texts[run] for run in changed})
        write.set_fields(key, {run: msgspec.json.encode(new).decode() for run, new in changed.items()})
        with suppress(Stale, Restored):
            ledger.apply(write)
            return
