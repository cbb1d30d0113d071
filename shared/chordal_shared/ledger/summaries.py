"""What Redis keeps of each sealed run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import msgspec

from chordal_shared.ledger.connection import Script
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Restored, Stale, Write
from chordal_shared.model.records import Sealed

_DROP = Script("drop")
decode = msgspec.json.Decoder(Sealed).decode


def exists(ledger: Ledger, run_id: str) -> bool:
    return bool(ledger.connection.call("HEXISTS", ledger.keys.sealed, run_id))


def read(ledger: Ledger, run_ids: Sequence[str]) -> dict[str, Sealed]:
    """The summaries of those runs that have one."""
    texts = ledger.fields(ledger.keys.sealed, run_ids)
    return {run_id: decode(text) for run_id, text in zip(run_ids, texts, strict=True) if text}


def run_ids(ledger: Ledger) -> Iterator[str]:
    return (run_id.decode() for run_id, _ in ledger.connection.scan_hash(ledger.keys.sealed))


def replace_run(ledger: Ledger, run_id: str, plan: str, log_length: int, summary: Sealed) -> bool:
    """Drops a live run and keeps its summary. False if its log has grown past `log_length`."""
    keys = ledger.keys
    own = keys.run(run_id), keys.log(run_id), keys.blobs(run_id), keys.completion(run_id)
    touched = (*own, keys.plan(plan), keys.ended, keys.sealed)
    return bool(ledger.connection.run(_DROP, touched, run_id, log_length, msgspec.json.encode(summary)))


def reinstate(write: Write, run_id: str, summary: Sealed, submitted: float) -> None:
    """Lists a sealed run that only the store remembered."""
    write.set_fields(write.keys.sealed, {run_id: msgspec.json.encode(summary).decode()})
    write.command("ZADD", write.keys.runs, round(submitted * 1000), run_id)


def update(ledger: Ledger, run_id: str, change: Callable[[Sealed], Sealed]) -> None:
    """Applies `change` to the run's summary, if it has one, and again if somebody else wrote first."""
    key = ledger.keys.sealed
    while (text := ledger.connection.call("HGET", key, run_id)) is not None:
        if (new := change(old := decode(text))) == old:
            return
        write = ledger.write()
        write.require_same(key, {run_id: text})
        write.set_fields(key, {run_id: msgspec.json.encode(new).decode()})
        with suppress(Stale, Restored):
            ledger.apply(write)
            return
