"""Spells a transaction out as a ledger write."""

from collections.abc import Callable

import msgspec

from chordal.rules.transaction import Outbox, Transaction
from chordal_shared.errors import Fault
from chordal_shared.ledger.write import Write
from chordal_shared.model.records import HEAD, PAUSE, halt_field, tally_field

_CHORD_GRACE = 0.5
"""How long a chord's body has to arrive before a sweeper releases the join."""
_KEPT_NOTICES = 10_000
STOPPING = halt_field("")
_encode = msgspec.json.Encoder().encode


def add_to_write(tx: Transaction, write: Write, actor: str, task: str | None) -> dict[str, str]:
    """Returns the new text of each field written, empty for one removed."""
    run_id = tx.run.id
    key = write.keys.run(run_id)
    texts = {field: "" if value is None else _encode(value).decode() for field, value in tx.writes.items()}
    reads, writes = tx.reads, texts
    if tx.touches_shared:
        shared_reads, reads = _split(reads)
        shared_writes, writes = _split(texts)
        write.require_same(write.keys.shared, shared_reads)
        write.set_fields(write.keys.shared, shared_writes)
    if run_id and HEAD not in writes:
        write.require_run(run_id)
    write.require_same(key, reads)
    write.set_fields(key, writes)
    # Stopping a run is how an operator makes room in a full Redis.
    if not run_id or STOPPING in writes or writes.get(PAUSE):
        write.allow_when_full()
    else:
        write.allow_when_full_if(key, STOPPING)
    _tallies(tx, write, key)
    if tx.events:
        write.log(run_id, actor, task, tx.events)
    for counter, arrival in tx.arrivals.items():
        chore = arrival.task.text(run_id) if arrival.task and arrival.threshold else ""
        delay = _CHORD_GRACE if counter == tx.chorded else None
        write.count(run_id, counter, arrival.amount, arrival.threshold, chore, delay)
    if tx.used_outbox is not None:
        _sequel(tx.used_outbox, write, run_id)
        if tx.used_outbox.ended and tx.run.settings.otlp_endpoint:
            write.command("XADD", write.keys.untraced, "MAXLEN", "~", _KEPT_NOTICES, "*", "run", run_id)
    return texts


def store_blobs(tx: Transaction, put: Callable[[str, bytes], object], tried: dict[str, Fault | None]) -> bool:
    """Makes the transaction's large values durable, each once however often its rule is applied.

    Returns False if one was refused. The rule must then be applied again with `tried` as its
    `blobs_tried`, so that it meets the fault at the place where it stores that value.
    """
    is_refused = False
    # The largest come first, so that none that fits in Redis is left there by a rule that fails.
    for digest, text in sorted(tx.blobs.items(), key=lambda blob: -len(blob[1])):
        if is_refused and len(text) <= tx.run.settings.max_value_bytes:
            break
        if digest not in tried:
            try:
                put(tx.run.id, text)
                tried[digest] = None
            except Fault as fault:
                tried[digest], is_refused = fault, True
    return not is_refused


def post_notice(write: Write, kind: str, run_id: str, operation: str) -> None:
    notice = ("kind", kind, "run", run_id, "operation", operation)
    write.command("XADD", write.keys.notices, "MAXLEN", "~", _KEPT_NOTICES, "*", *notice)


def index_entry(run_id: str, operation: str) -> str:
    return f"{run_id}\n{operation}"


def _split(texts: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    shared = {field: text for field, text in texts.items() if field[0] == "!"}
    return shared, {field: text for field, text in texts.items() if field not in shared}


def _tallies(tx: Transaction, write: Write, key: str) -> None:
    changes: dict[str | None, int] = {"total": tx.added_operations}
    has_effect = False
    for operation, before in tx.tallies_before.items():
        op = tx.writes[operation]
        after, has_effect = op.tally, has_effect or op.effect is not None
        if after != before:
            changes[before] = changes.get(before, 0) - 1
            changes[after] = changes.get(after, 0) + 1
    if has_effect:
        write.command("HINCRBY", write.keys.fleet, "effect-writes", 1)
    for name, change in changes.items():
        if name and change:
            write.command("HINCRBY", key, tally_field(name), change)


def _sequel(sequel: Outbox, write: Write, run_id: str) -> None:
    keys = write.keys
    for text, delay in sequel.timers.items():
        if delay is None:
            write.command("ZREM", keys.timers, text)
        else:
            write.schedule(keys.timers, delay, text)
    for run, task in sequel.later_tasks:
        write.follow_up(run, task.text(run))
    for list_field, item in sequel.appends:
        write.append(run_id, list_field, _encode(item).decode())
    for (name, operation), present in sequel.indexes.items():
        entry = index_entry(run_id, operation)
        write.command(
            *(("ZADD", keys.index(name), 0, entry) if present else ("ZREM", keys.index(name), entry))
        )
    for slot in sequel.suspects:
        write.command("SADD", keys.suspects, slot)
    for conflict in sequel.conflicts:
        entry = f"{index_entry(conflict.run, conflict.operation)}\n{conflict.attempt}"
        write.command("HSET", keys.conflicts, entry, _encode(conflict).decode())
        write.command("ZADD", keys.index("conflicts"), 0, entry)
        sequel.notices.append(("conflict", conflict.operation))
    for metric, amount in sequel.metrics.items():
        write.command("HINCRBY", keys.metrics, metric, amount)
    for kind, operation in sequel.notices:
        post_notice(write, kind, run_id or sequel.conflicts[0].run, operation)
    if sequel.ended:
        write.schedule(keys.ended, 0, run_id)
        write.command("XADD", keys.completion(run_id), "*", "ended", 1)
