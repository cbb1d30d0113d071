"""Turns a transaction into a ledger write."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

import msgspec

from chordal.engine.dispatch.local_queues import shared_queue
from chordal.rules.transaction import Outbox, Transaction
from chordal_shared.errors import Fault
from chordal_shared.ledger import (
    conflicts,
    fleet,
    indexes,
    lists,
    metrics,
    offers,
    permits,
    runs,
    slots,
    streams,
    sums,
    timers,
)
from chordal_shared.ledger.lists import RunList
from chordal_shared.ledger.write import Write
from chordal_shared.model.events import OfferedEvent
from chordal_shared.model.fields import RESULT, SHARED_MARK, SPENT
from chordal_shared.model.offers import Offer

_CHORD_GRACE = 0.5
"""How long a chord's body has to arrive before a sweeper releases the join."""
_encode = msgspec.json.Encoder().encode


def add_to_write(tx: Transaction, write: Write, actor: str, task: str | None) -> dict[str, str]:
    """Adds all that the transaction read and wants. Returns each written field's text, empty if removed."""
    run_id = tx.run.id
    texts = {field: "" if value is None else _encode(value).decode() for field, value in tx.writes.items()}
    reads, writes = tx.reads, texts
    if tx.touches_shared:
        (shared_reads, reads), (shared_writes, writes) = _split(reads), _split(texts)
        runs.update_shared(write, shared_reads, shared_writes)
    runs.update(write, run_id, reads, writes)
    _add_tallies(tx, write)
    if tx.events:
        runs.append_log(write, run_id, actor, task, tx.events)
    for counter, arrival in tx.arrivals.items():
        entry = arrival.task.text(run_id) if arrival.task and arrival.threshold else ""
        delay = _CHORD_GRACE if counter == tx.chorded else None
        runs.count_arrivals(write, run_id, counter, arrival.amount, arrival.threshold, entry, delay)
    if tx.used_outbox is not None:
        _add_outbox(tx.used_outbox, write, run_id)
        if tx.used_outbox.ended or tx.used_outbox.metrics:
            _add_by_workflow(tx, write)
        if tx.used_outbox.ended and tx.run.settings.otlp_endpoint:
            streams.add_untraced(write, run_id)
    return texts


def add_offers(tx: Transaction, write: Write, made: list[Offer]) -> None:
    """Adds the offers to the write, and an event for each to the transaction."""
    offers.add_all(write, made)
    for offer in made:
        batch = len(offer.tickets) if offer.pooled or len(offer.tickets) > 1 else None
        chord = offer.chord.id if offer.chord else None
        queue = shared_queue(offer.queue_lane.queue)
        tx.record(offer.tickets[0][0], OfferedEvent(offer.id, queue, batch, chord))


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


def _add_by_workflow(tx: Transaction, write: Write) -> None:
    """Adds the transaction's counts to its workflow's, and moves a run that has ended to its new list."""
    run_id, workflow = tx.run.id, ""
    with suppress(msgspec.DecodeError):  # A run must be able to end even if its head is damaged.
        workflow = tx.run.head.workflow if run_id else ""
    for counter, amount in tx.outbox.metrics.items():
        metrics.add_for_workflow(write, workflow, counter, amount)
    if tx.outbox.ended and workflow:
        result = tx.writes[RESULT]
        metrics.add_run_time(write, workflow, run_id, RunList(workflow).name)
        lists.end(write, run_id, RunList(workflow, result.outcome, result.failed_items > 0))


def _split(texts: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    shared = {field: text for field, text in texts.items() if field[0] == SHARED_MARK}
    return shared, {field: text for field, text in texts.items() if field not in shared}


def _add_tallies(tx: Transaction, write: Write) -> None:
    changes: dict[str | None, int] = defaultdict(int)
    changes["total"] = tx.added_operations
    has_effect, writes = False, tx.writes
    for operation, before in tx.tallies_before.items():
        op = writes[operation]
        changes[before] -= 1
        changes[op.tally] += 1
        if op.effect is not None:
            has_effect = True
    if has_effect:
        fleet.count_effect_write(write)
    runs.add_to_tallies(write, tx.run.id, changes)


def _add_outbox(outbox: Outbox, write: Write, run_id: str) -> None:
    if outbox.timers:
        timers.update(write, outbox.timers)
    for run, task in outbox.later_tasks:
        timers.add_follow_up(write, run, task.text(run))
    for list_field, item in outbox.appends:
        runs.append_item(write, run_id, list_field, _encode(item).decode())
    for allowance, change in outbox.allowances.items():
        permits.change(write, run_id, allowance, change)
    for unit, most in outbox.most_spent.items():
        sums.require_below(write, run_id, SPENT, unit, most)
    if outbox.charges:
        sums.add(write, run_id, SPENT, outbox.charges)
    for (index, operation), present in outbox.indexes.items():
        indexes.update(write, index, run_id, operation, present)
    for slot in outbox.suspects:
        slots.suspect(write, slot)
    for kind, operation in outbox.notices:
        streams.add_notice(write, kind, run_id or outbox.conflicts[0].run, operation)
    for conflict in outbox.conflicts:
        conflicts.add(write, conflict)
        streams.add_notice(write, "conflict", conflict.run, conflict.operation)
    if outbox.ended:
        runs.mark_ended(write, run_id)
