"""An operator's word that a host, a worker or a time before a restore can no longer send a request."""

from contextlib import suppress
from functools import partial

import msgspec

from chordal.engine.engine import Engine
from chordal.history import audit, worklists
from chordal.rules import actions
from chordal.rules.effects.reconciliation import restored_slot
from chordal.witness.deaths import Witness, declare_gone
from chordal_shared.errors import NotFound, Refused
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.workers import live_workers
from chordal_shared.ledger.write import RunGone


class Attested(msgspec.Struct, frozen=True):
    slots: list[str]
    effects: list[tuple[str, str]]
    """The run and operation of each unsettled effect that those slots might still have sent."""


def attest(engine: Engine, name: str | None, by: str, reason: str) -> Attested:
    """`name` is a host, a worker or a slot. None stands for whatever ran before the ledger was restored."""
    ledger = engine.ledger
    Witness(ledger).testify()
    unsettled = list(worklists.unsettled_effects(engine))
    if name is None:
        slots = _restores(engine)
    else:
        slots = _slots_under(engine, name, {slot for effect in unsettled for slot in effect.senders})
    write = ledger.write()
    audit.record(write, "attest", by, subject=name or "restore", slots=sorted(slots), reason=reason)
    ledger.apply_anyway(write)
    declare_gone(ledger, sorted(slots))
    if name is None:
        # Every later submission under a chosen id reads this, so it must not expire as a death does.
        ledger.connection.batch([("PERSIST", ledger.keys.gone(slot)) for slot in slots])
    affected = []
    for effect in unsettled:
        if senders := sorted(slots.intersection(effect.senders)):
            affected.append((effect.run, effect.operation))
            rule = partial(actions.attest, operation=effect.operation, slots=senders, by=by, reason=reason)
            with suppress(RunGone):
                engine.act(effect.run, rule)
    return Attested(sorted(slots), affected)


def _restores(engine: Engine) -> set[str]:
    engine.store.check_mark()
    ledger = engine.ledger
    epoch = int(ledger.connection.call("HGET", ledger.keys.fleet, "epoch") or 0)
    if not epoch:
        raise Refused("no restore of this ledger has been noticed, so there is nothing to attest")
    from chordal.evidence.reinstate import reinstate_runs

    reinstate_runs(engine)
    return {restored_slot(number + 1) for number in range(max(epoch, ledger.epoch))}


def _slots_under(engine: Engine, name: str, senders: set[str]) -> set[str]:
    ledger, fleet = engine.ledger, engine.new_snapshot("")
    doubted = {
        slot for slot in senders | _silent_slots(ledger) if ":" in slot and fleet.gone_at(slot) is None
    }
    slots = {slot for slot in doubted if f"{slot}:".startswith(f"{name}:")}
    living = [worker.name for worker in live_workers(ledger)]
    alive = [slot for slot in sorted(slots) if fleet.seen_alive(slot)]
    alive += [worker for worker in living if worker == name or any(s.startswith(f"{worker}:") for s in slots)]
    if alive:
        raise Refused(
            f"{alive[0]} was just seen alive, so it could still send a request; stop it, and try again "
            f"after {ledger.settings.lease:g} s",
            code="CH-1022",
        )
    if not slots:
        workers = sorted({":".join(slot.split(":")[:2]) for slot in doubted})
        raise NotFound(f"nothing on {name!r} is in doubt; in doubt are: {', '.join(workers[:20]) or 'none'}")
    return slots


def _silent_slots(ledger: Ledger) -> set[str]:
    keys = ledger.keys
    suspects, lapsed = ledger.connection.batch(
        [("SMEMBERS", keys.suspects), ("ZRANGEBYSCORE", keys.leases, "-inf", ledger.now() * 1000)]
    )
    return {*suspects, *lapsed}
