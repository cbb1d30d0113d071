"""A live run: its hash of fields, its log and its end. Also the fields that runs share."""

from collections.abc import Iterator, Mapping, Sequence

from chordal_shared.ledger import lists
from chordal_shared.ledger.connection import pairs, stream_time
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Rejected, RunGone, Write
from chordal_shared.model.events import RecordedEvent, encode_entry
from chordal_shared.model.fields import HALT, HEAD, PAUSE, SHARED_MARK, TALLIES, tally_field

_ENTRIES_AT_ONCE = 200
_TALLY_FIELDS = {name: tally_field(name) for name in TALLIES}


def exists(ledger: Ledger, run_id: str) -> bool:
    return bool(ledger.connection.call("HEXISTS", ledger.keys.run(run_id), HEAD))


def heads_and_summaries(ledger: Ledger, run_ids: Sequence[str]) -> list[tuple[str | None, str | None]]:
    """The texts for each run. A live run has a head, a sealed one a summary, and an unknown one neither."""
    keys = ledger.keys
    reads = [("HGET", keys.run(run_id), HEAD) for run_id in run_ids]
    *heads, summaries = ledger.connection.batch([*reads, ("HMGET", keys.sealed, *run_ids)])
    return list(zip(heads, summaries, strict=True))


def fields(ledger: Ledger, run_id: str, names: Sequence[str]) -> list[str | None]:
    return ledger.fields(ledger.keys.run(run_id), names)


def raw_fields(ledger: Ledger, run_id: str, names: Sequence[str]) -> list[bytes | None]:
    return ledger.fields(ledger.keys.run(run_id), names, binary=True)


def shared_fields(ledger: Ledger, names: Sequence[str]) -> list[str | None]:
    return ledger.fields(ledger.keys.shared, names)


def fields_of_many(ledger: Ledger, wanted: Sequence[tuple[str, Sequence[str]]]) -> list[list[str | None]]:
    """For each pair of a run and names, those fields, all in one round trip."""
    reads = [("HMGET", ledger.keys.run(run_id), *names) for run_id, names in wanted]
    return ledger.connection.batch(reads) if reads else []


def some_fields_of_many(
    ledger: Ledger, run_ids: Sequence[str], count: int
) -> list[tuple[dict[str, str], bool]]:
    """For each run, about `count` fields and whether it has no others, all in one round trip."""
    reads = [("HSCAN", ledger.keys.run(run_id), 0, "COUNT", count) for run_id in run_ids]
    return [(dict(pairs(flat)), cursor == "0") for cursor, flat in ledger.connection.batch(reads)]


def all_fields(ledger: Ledger, run_id: str) -> Iterator[tuple[bytes, bytes]]:
    """Each field's name and text, in no order. One may come twice."""
    return ledger.connection.scan_hash(ledger.keys.run(run_id))


def log_length(ledger: Ledger, run_id: str) -> int:
    return int(ledger.connection.call("LLEN", ledger.keys.log(run_id)))


def log_entries(ledger: Ledger, run_id: str, start: int, count: int) -> list[bytes]:
    key = ledger.keys.log(run_id)
    return list(ledger.connection.call("LRANGE", key, start, start + count - 1, binary=True))


def log(ledger: Ledger, run_id: str, start: int = 0) -> Iterator[bytes]:
    """The log's entries from `start` to its end."""
    while entries := log_entries(ledger, run_id, start, _ENTRIES_AT_ONCE):
        yield from entries
        start += len(entries)


def live_ids(ledger: Ledger) -> Iterator[str]:
    prefix = ledger.keys.run("")
    return (key.decode().removeprefix(prefix) for key in ledger.connection.scan_keys(prefix + "*"))


def times(ledger: Ledger, run_id: str) -> tuple[float | None, float | None]:
    """When a live run was submitted, and when it ended."""
    keys = ledger.keys
    reads = [("LRANGE", keys.log(run_id), 0, 0), ("XRANGE", keys.completion(run_id), "-", "+", "COUNT", 1)]
    first, ends = ledger.connection.batch(reads)
    return entry_time(first[0]) if first else None, stream_time(ends[0][0]) if ends else None


def entry_time(entry: str) -> float:
    """When a log's entry was written, in seconds."""
    return int(entry[1 : entry.index(",")]) / 1000


def require_unknown(write: Write, run_id: str, otherwise: type[Rejected]) -> None:
    """Requires that no run, live or sealed, has the id."""
    write.require_field(write.keys.run(run_id), HEAD, False, otherwise)
    write.require_field(write.keys.sealed, run_id, False, otherwise)


def mark_submitted(write: Write, run_id: str, workflow: str) -> None:
    """Lists the run, and keeps the blobs that were stored for it from expiring."""
    lists.add(write, run_id, workflow)
    write.command("PERSIST", write.keys.blobs(run_id))


def mark_ended(write: Write, run_id: str) -> None:
    """Queues the run for sealing, and wakes those who wait for its end."""
    write.schedule(write.keys.ended, 0, run_id)
    write.command("XADD", write.keys.completion(run_id), "*", "ended", 1)


def update(write: Write, run_id: str, reads: Mapping[str, str], writes: Mapping[str, str]) -> None:
    """Sets `writes` if the run is there and `reads` still hold. An empty text stands for an absent field."""
    key = write.keys.run(run_id)
    if run_id and HEAD not in writes:
        write.require_field(key, HEAD, True, RunGone)
    write.require_same(key, reads)
    write.set_fields(key, writes)
    # Stopping a run is how an operator makes room in a full Redis.
    if not run_id or HALT in writes or writes.get(PAUSE):
        write.allow_when_full()
    else:
        write.allow_when_full_if(key, HALT)


def update_shared(write: Write, reads: Mapping[str, str], writes: Mapping[str, str]) -> None:
    write.require_same(write.keys.shared, reads)
    write.set_fields(write.keys.shared, writes)


def add_to_tallies(write: Write, run_id: str, changes: Mapping[str | None, int]) -> None:
    """`changes` are by the names in `TALLIES`. The one under None is left out."""
    key = write.key(write.keys.run(run_id))
    for name, change in changes.items():
        if change and name:
            write.commands.append(("HINCRBY", key, _TALLY_FIELDS[name], change))


def append_item(write: Write, run_id: str, list_field: str, text: str) -> None:
    key = write.keys.shared if list_field[0] == SHARED_MARK else write.keys.run(run_id)
    write.commands.append(("append", write.key(key), list_field, text))


def append_log(
    write: Write, run_id: str, actor: str, task: str | None, events: Sequence[RecordedEvent]
) -> None:
    """Adds the entry `[time, actor, task, events]`. The script supplies the time."""
    write.commands.append(("log", write.key(write.keys.log(run_id)), encode_entry(actor, task, events)))


def count_arrivals(
    write: Write, run_id: str, field: str, amount: int, threshold: int, task: str, delay: float | None
) -> None:
    """Adds to a counter. At `threshold` it defers `task`: as a follow-up, or as a timer after `delay`."""
    run, timers = write.key(write.keys.run(run_id)), write.key(write.keys.timers)
    wait = write.lease_ms if delay is None else int(delay * 1000)
    write.commands.append(("count", run, field, amount, threshold, timers, task, wait, delay is not None))
