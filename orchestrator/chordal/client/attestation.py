"""Records an operator's word that a host, a worker or all that ran before a restore can send no more."""

from contextlib import suppress
from functools import partial

import msgspec

from chordal.engine.engine import Engine
from chordal.history import audit, worklists
from chordal.rules import actions
from chordal.rules.effects.senders import restored_slot
from chordal.witness.deaths import Witness
from chordal_shared.errors import NotFound, Refused
from chordal_shared.ledger import fleet
from chordal_shared.ledger.slots import declare_gone, gone_at, seen_alive, silent
from chordal_shared.ledger.workers import live_workers
from chordal_shared.ledger.write import RunGone


class Attestation(msgspec.Struct, frozen=True):
    """The slots that were declared gone."""

    slots: list[str]
    effects: list[tuple[str, str]]
    """The run and operation of each unsettled effect that those slots might still have sent."""


def attest(engine: Engine, name: str | None, by: str, reason: str) -> Attestation:
    """Declares a host, a worker or a slot gone. None stands for all that ran before a restore."""
    ledger = engine.ledger
    Witness(ledger).report()
    unsettled = list(worklists.unsettled_effects(engine))
    if name is None:
        slots = _slots_before_restores(engine)
    else:
        slots = _slots_under(engine, name, {slot for effect in unsettled for slot in effect.senders})
    write = ledger.write()
    audit.record(write, "attest", by, subject=name or "restore", slots=sorted(slots), reason=reason)
    ledger.apply_anyway(write)
    # Every later submission under a chosen id reads a restore's record, so that one must not expire.
    declare_gone(ledger, sorted(slots), for_ever=name is None)
    affected = []
    for effect in unsettled:
        if senders := sorted(slots.intersection(effect.senders)):
            affected.append((effect.run, effect.operation))
            rule = partial(actions.attest, operation=effect.operation, slots=senders, by=by, reason=reason)
            with suppress(RunGone):
                engine.apply_rule(effect.run, rule)
    return Attestation(sorted(slots), affected)


def _slots_before_restores(engine: Engine) -> set[str]:
    engine.store.check_mark()
    ledger = engine.ledger
    epoch = fleet.epoch(ledger)
    if not epoch:
        raise Refused("no restore of this ledger has been noticed, so there is nothing to attest")
    from chordal.evidence.reinstate import reinstate_runs

    reinstate_runs(engine)
    return {restored_slot(number + 1) for number in range(max(epoch, ledger.epoch))}


def _slots_under(engine: Engine, name: str, senders: set[str]) -> set[str]:
    """Returns the slots of a host or a worker that are in doubt. Raises `Refused` if one may be alive."""
    ledger = engine.ledger
    doubted = {slot for slot in senders | silent(ledger) if ":" in slot and gone_at(ledger, slot) is None}
    slots = {slot for slot in doubted if f"{slot}:".startswith(f"{name}:")}
    living = [worker.name for worker in live_workers(ledger)]
    alive = [slot for slot in sorted(slots) if seen_alive(ledger, slot)]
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
