"""What people and other programs do to a run. Each action records who took it."""

import shlex
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Literal

import msgspec
from msgspec import Raw

from chordal.rules import approvals, waits
from chordal.rules.effects import reconciliation, senders, settlement
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import store_all
from chordal.rules.limits import budgets
from chordal.rules.operations.halts import halt, own_halt
from chordal.rules.ports import output_ports, values_for_outputs
from chordal.rules.reuse import inheritance
from chordal.rules.transaction import Transaction
from chordal_shared import identities
from chordal_shared.errors import Fault, NotFound, Refused
from chordal_shared.model import deferred, events
from chordal_shared.model.fields import BUDGET, HEAD, OUT_OF_BUDGET, PAUSE, RESULT, SIGNAL
from chordal_shared.model.lifecycle import RUNNING
from chordal_shared.model.plan import Node, Plan, Port
from chordal_shared.model.records import Halt, Head, Operation, RunResult, Signal

Resolution = Literal["committed", "absent", "failed"]


def submit(tx: Transaction, head: Head) -> None:
    tx.set(HEAD, head)
    tx.record("", events.SubmittedEvent(head.by))
    tx.added_operations += len(tx.run.program.root.nodes)
    if head.lineage is None:
        tx.do_in_this_write(deferred.OpenGraph("", 0))
    else:
        tx.record("", events.LineageEvent(head.lineage.kind, head.lineage.source, head.lineage.reason))
        # What it inherits can be read only once this write has put it in place.
        tx.do_in_later_write(deferred.OpenGraph("", 0))


def cancel(tx: Transaction, by: str, reason: str | None, *, compensate: bool) -> None:
    _require_live(tx)
    current = own_halt(tx, "")
    if current is not None and current.kind != "cancelled":
        raise Refused(f"run {tx.run.id!r} is already stopping, because {current.operation} failed")
    if current is not None and compensate and not current.compensate:
        raise Refused(
            f"run {tx.run.id!r} is already being cancelled with nothing undone; "
            "once it has ended, resume it and cancel that with --compensate"
        )
    if current is None:
        tx.record("", events.CancelEvent(by, reason, compensate or None))
        halt(tx, None, "", Halt("cancelled", by=by, reason=reason, compensate=compensate))
        waits.unpause(tx)


def pause(tx: Transaction, by: str, reason: str | None) -> None:
    _require_live(tx)
    if is_for_budget := tx.read_field(OUT_OF_BUDGET, bool):
        tx.set(OUT_OF_BUDGET, False)  # A larger budget must not undo this person's pause.
    if is_for_budget or not tx.read_field(PAUSE, bool):
        tx.set(PAUSE, True)
        tx.record("", events.PauseEvent(by, reason))


def resume(tx: Transaction, by: str, reason: str | None) -> None:
    _require_live(tx)
    if budgets.is_paused_for_budget(tx) and not own_halt(tx, ""):
        advice = f"`chordal budget {shlex.quote(tx.run.id)} AMOUNT` raises that, and lets it go on"
        raise Refused(
            f"run {tx.run.id!r} is paused, as {budgets.read_exhaustion(tx)}; {advice}", code="CH-1142"
        )
    if waits.unpause(tx):
        tx.record("", events.ResumeEvent(by, reason))


def set_budget(
    tx: Transaction,
    changes: Mapping[str, Decimal] | None,
    by: str,
    reason: str | None,
    *,
    only_if: Mapping[str, Decimal] | None = None,
) -> None:
    """Changes the budget of these units, or with None removes it. That may pause the run or let it go on."""
    _require_live(tx)
    before = budgets.read_budget(tx)
    if only_if is not None and only_if != before:
        now = ", ".join(f"{unit} {most:,f}" for unit, most in before.items()) or "none"
        message = f"the budget of run {tx.run.id!r} has changed, and is now {now}; nothing was done"
        raise Refused(message, code="CH-5058")
    budget = {} if changes is None else {**before, **changes}
    tx.set(BUDGET, budget or None)
    tx.record("", events.BudgetEvent({unit: f"{most:f}" for unit, most in budget.items()}, by, reason))
    if why := budgets.read_exhaustion(tx):
        budgets.pause(tx, why)
    else:
        waits.end_pause_for_budget(tx, by, reason)


def signal(tx: Transaction, event: str, outputs: Mapping[str, Any], by: str) -> bool:
    """Sends an event, and returns whether this was its first signal. That one stands, for later waits too."""
    plan, subject = tx.run.program.plan, f"event {event!r}"
    kept = _checked(tx, event_ports(plan, event), outputs, subject)
    for node in _waiting_for(plan, event):
        # Two waits for one event may ask different things of the same output.
        ports = {port.name: port for port in node.outputs}
        _checked(tx, ports, {name: value for name, value in outputs.items() if name in ports}, subject)
    field = SIGNAL + event
    if tx.read_field(field, Signal) is not None:
        return False
    _require_live(tx)
    tx.set(field, Signal(kept))
    tx.record("", events.SignalEvent(event, by, kept))
    tx.do_in_later_write(deferred.WakeWaiters(field, 0))
    return True


def event_ports(plan: Plan, event: str) -> dict[str, Port]:
    return {port.name: port for node in _waiting_for(plan, event) for port in node.outputs}


def _waiting_for(plan: Plan, event: str) -> list[Node]:
    nodes = [node for graph in plan.graphs for node in graph.nodes.values()]
    if waiting := [node for node in nodes if node.wait and event and node.wait.event == event]:
        return waiting
    known = sorted({node.wait.event for node in nodes if node.wait and node.wait.event})
    raise Refused(f"no node waits for event {event!r}; there are: {', '.join(known) or 'none'}")


def decide(
    tx: Transaction, operation: str, outputs: Mapping[str, Any], by: str, shown: str | None, *aliases: str
) -> None:
    """Answers a `human` node. `shown` is the digest of what the person saw, if the caller knows it.

    If `by` is no approver and one of the person's `aliases` is, the answer is given under that.
    """
    ref, op = find(tx, operation)
    if ref.node.type != "human":
        raise Refused(f"{operation!r} is a {ref.node.type} node, and only a human node takes a decision")
    if op is None or op.state != RUNNING or op.open_calls:
        state = (op or Operation()).visible_state
        raise Refused(f"{operation!r} is not waiting for a decision: it is {state}")
    digest = shown_digest(op)
    if shown not in (None, digest):
        raise Refused(f"the decision was made on {shown}, but {operation!r} now shows {digest}")
    if ref.node.approval:
        by = approvals.answering_name(tx, ref, op, (by, *aliases))
    ports = {port.name: port for port in approvals.asked_ports(ref.node)}
    approvals.conclude(tx, ref, tx.edit(operation), _checked(tx, ports, outputs, repr(operation)), by, digest)


def shown_digest(op: Operation) -> str:
    return identities.digest(msgspec.json.encode(op.received or {}, order="sorted"))


def resolve(
    tx: Transaction,
    operation: str,
    resolution: Resolution,
    outputs: Mapping[str, Any],
    *,
    attempt: int | None,
    by: str,
    reason: str,
) -> None:
    """Settles an unknown effect on a person's word."""
    ref, op = find(tx, operation)
    effect = op.effect if op else None
    if op is None or effect is None or not reconciliation.is_unsettled(op):
        settled = (
            f": {effect.settled_by} settled it as {effect.status}" if effect and effect.settled_by else ""
        )
        raise Refused(f"{operation!r} has no unknown effect{settled}", code="CH-1021")
    if attempt not in (None, effect.attempt):
        raise Refused(
            f"the unknown effect of {operation!r} is attempt {effect.attempt}, not {attempt}", code="CH-1021"
        )
    if outputs and resolution != "committed":
        raise Refused("only an effect resolved as committed has outputs")
    if resolution == "absent":
        _require_possibly_absent(tx, op, operation)
    op = tx.edit(operation)
    tx.record(operation, events.ResolutionEvent(resolution, by, reason), effect.attempt)
    kept = None
    if resolution == "committed":
        kept = _checked(tx, output_ports(ref, outputs), outputs, repr(operation))
    elif resolution == "absent":
        inheritance.note_absent(tx, ref, op)
    settlement.resolve(tx, ref, op, resolution, kept, by, reason)


def attest(tx: Transaction, operation: str, slots: list[str], by: str, reason: str) -> None:
    """Notes an operator's word that these slots are gone, and asks the probe now."""
    op = tx.read(operation)
    if op is not None and reconciliation.is_unsettled(op):
        tx.record(operation, events.AttestationEvent(slots, by, reason), op.attempt)
        reconciliation.ask_after_attestation(tx, tx.locate(operation), tx.edit(operation))


def find(tx: Transaction, operation: str) -> tuple[OperationRef, Operation | None]:
    """The operation's reference, and its record if it has one. Raises `NotFound` if the id fits no node."""
    if (ref := tx.run.program.find(operation)) is None:
        raise NotFound(f"run {tx.run.id!r} has no operation {operation!r}")
    return ref, tx.read(operation)


def _require_possibly_absent(tx: Transaction, op: Operation, operation: str) -> None:
    if op.effect and op.effect.status == "committed":
        raise Refused(f"the step of {operation!r} returned, so its effect exists; resolve it as committed")
    if slot := senders.living_sender(tx, op):
        raise Refused(
            f"{operation!r} cannot be called absent while {slot} is alive, as it could still send the "
            "request; wait for it or stop that process",
            code="CH-1022",
        )


def _require_live(tx: Transaction) -> None:
    if result := tx.read_field(RESULT, RunResult):
        raise Refused(f"run {tx.run.id!r} has ended: {result.outcome}", code="CH-1020")


def _checked(
    tx: Transaction, ports: Mapping[str, Port], given: Mapping[str, Any], subject: str
) -> dict[str, Raw]:
    try:
        return store_all(tx, values_for_outputs(ports, given))
    except (ValueError, Fault) as error:
        raise Refused(f"{subject}: {error}") from None
