"""What waits for a person, across the fleet: unsettled effects and decisions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from typing import Any, TypeVar

import msgspec

from chordal.engine.engine import Engine
from chordal.history.commands import command, output_options
from chordal.history.conflicts import open_conflicts
from chordal.history.live import LiveView
from chordal.history.unreadable import passing_over, warn
from chordal.rules import approvals
from chordal.rules.actions import shown_digest
from chordal.rules.attempts.claims import key_seed
from chordal.rules.effects.reconciliation import is_unsettled
from chordal.rules.transaction import Transaction
from chordal_shared import identities
from chordal_shared.errors import Failure, Refused
from chordal_shared.ledger import indexes
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import RunGone
from chordal_shared.model.operation_id import iteration_of, key_label, node_of, step_of
from chordal_shared.model.plan import Port
from chordal_shared.model.records import Asking, Operation

Iteration = int | str | Sequence[int | str] | None
"""An index from 0 or an item's key, or one for each loop, outermost first."""


class UnsettledEffect(msgspec.Struct, frozen=True):
    """An effect on the operators' queue.

    `status` is `unknown`, `committed` (with a result that cannot be used) or `conflict`.
    """

    run: str
    operation: str
    node: str
    attempt: int
    key: str
    status: str
    command: str
    target: str | None = None
    guarantee: str | None = None
    age: float | None = None
    verdicts: tuple[str, ...] = ()
    held: str | None = None
    """Why it waits for a person. None while a probe or a resend may still settle it."""
    cause: Failure | None = None
    senders: tuple[str, ...] = ()
    """The slots that may still send the request."""
    outputs: tuple[Port, ...] = ()
    iteration: tuple[int | str, ...] = ()
    workflow: str | None = None
    asks: int = 0
    asking: bool = False
    """Whether the probe will be asked again."""


class PendingEscalation(msgspec.Struct, frozen=True):
    """From `at`, these people may answer an approval too."""

    at: datetime
    approvers: tuple[str, ...]


class Question(msgspec.Struct, frozen=True):
    """A `human` node that waits for its decision."""

    run: str
    operation: str
    node: str
    inputs: dict[str, Any]
    shown: str
    """The digest of `inputs`, which a decision records."""
    outputs: tuple[Port, ...]
    command: str
    iteration: tuple[int | str, ...]
    workflow: str
    approvers: tuple[str, ...] = ()
    """Who may answer by now. Empty if anybody may."""
    barred: tuple[str, ...] = ()
    """Who may not, for having submitted the run."""
    deadline: datetime | None = None
    escalations: tuple[PendingEscalation, ...] = ()


Entry = TypeVar("Entry", UnsettledEffect, Question)


def unsettled_effects(engine: Engine, run_id: str | None = None) -> Iterator[UnsettledEffect]:
    yield from _indexed(engine, "effects", run_id, partial(_as_effect, engine.ledger.now()))
    yield from conflicts(engine.ledger, run_id)


def _as_effect(now: float, tx: Transaction, operation: str, op: Operation) -> UnsettledEffect | None:
    effect = op.effect
    if effect is None or not is_unsettled(op):
        return None
    node = tx.locate(operation).node
    outputs = "[--output NAME=VALUE]..." if op.sub_call else output_options(node.outputs)
    choice = f"--committed {outputs}".strip() + (" | --absent" if effect.status == "unknown" else "")
    return UnsettledEffect(
        run=tx.run.id,
        operation=operation,
        node=node.id,
        attempt=effect.attempt,
        key=identities.idempotency_key(key_seed(tx, operation, op.generation)),
        status=effect.status,
        command=command("resolve", tx.run.id, operation, options=f"({choice} | --failed) --reason TEXT"),
        target=effect.target or (op.sub_call.impl if op.sub_call else node.impl),
        guarantee=effect.contract.guarantee,
        age=round(now - (effect.since or now), 3),
        verdicts=effect.verdicts,
        held=effect.held,
        cause=effect.cause,
        senders=tuple(slot for _, slot in effect.senders if tx.run.gone_at(slot) is None),
        outputs=node.outputs,
        iteration=iteration_of(operation),
        workflow=tx.run.head.workflow,
        asks=effect.asks,
        asking=effect.next == "ask",
    )


def conflicts(ledger: Ledger, run_id: str | None = None) -> Iterator[UnsettledEffect]:
    for found in open_conflicts(ledger, run_id):
        run, operation = found.run, found.operation
        yield UnsettledEffect(
            run=run,
            operation=operation,
            node=node_of(operation),
            attempt=found.attempt,
            key=found.key,
            status="conflict",
            command=command("resolve", run, operation, options="--acknowledge --reason TEXT"),
            held=f"{found.holder} reported that it took effect after it was given up: check for a repeat",
            iteration=iteration_of(operation),
        )


def questions(
    engine: Engine, run_id: str | None = None, *, with_inputs: bool = True, approver: str | None = None
) -> Iterator[Question]:
    """The questions that wait. With `approver`, only those that this person may answer now."""
    now = cache(engine.ledger.now)

    def as_question(tx: Transaction, operation: str, op: Operation) -> Question | None:
        if op.waiting != "person":
            return None
        run, node = tx.run.id, tx.locate(operation).node
        asking, ports = op.asking or Asking(), approvals.asked_ports(node)
        approvers = approvals.approvers_at(asking, now()) if op.asking else ()
        barred = approvals.barred(tx.run.head, node)
        if approver is not None and not approvals.may_answer(approver, approvers, barred):
            return None
        pending = [
            PendingEscalation(approvals.as_time(at), to) for at, to in asking.escalations if at > now()
        ]
        return Question(
            approvers=approvers,
            barred=barred,
            deadline=approvals.as_time(asking.deadline) if asking.deadline else None,
            escalations=tuple(pending),
            run=run,
            operation=operation,
            node=node.id,
            inputs=LiveView(engine, run).values(op.received) if with_inputs else {},
            shown=shown_digest(op),
            outputs=ports,
            command=command("decide", run, operation, options=output_options(ports)),
            iteration=iteration_of(operation),
            workflow=tx.run.head.workflow,
        )

    return _indexed(engine, "inbox", run_id, as_question)


def matching(found: Iterable[Entry], name: str | None, iteration: Iteration = None) -> list[Entry]:
    """Filters by `name`: an operation, or a node, which stands for each of its iterations and calls."""
    parts = (iteration,) if isinstance(iteration, int | str) else iteration
    path = None if parts is None else _labels(parts)
    near = [
        entry
        for entry in found
        if name in (None, entry.operation, entry.node, step_of(entry.operation))
        and (path is None or path == _labels(entry.iteration))
    ]
    return [entry for entry in near if entry.operation == name] or near


def _labels(iteration: Sequence[int | str]) -> list[str]:
    """In one spelling, since a command line cannot tell the number 3 from the text."""
    return [key_label(str(part)) for part in iteration]


def the_one(found: Iterable[Entry], name: str, iteration: Iteration, noun: str) -> Entry | None:
    """Returns the only match, and refuses to choose among several.

    None if nothing matches, and no iteration was asked for.
    """
    matches = matching(found, name, iteration)
    operations = list(dict.fromkeys(entry.operation for entry in matches))
    if len(operations) > 1:
        listed = ", ".join(operations[:10]) + ", ..." * (len(operations) > 10)
        raise Refused(
            f"{name!r} has {len(operations):,} {noun}s: {listed}. Name one of them, or give its iteration",
            code="CH-1023",
        )
    if not matches and iteration is not None:
        raise Refused(f"{name!r} has no {noun} in iteration {iteration}", code="CH-1021")
    return matches[0] if matches else None


def _indexed(
    engine: Engine,
    index: str,
    run_id: str | None,
    describe: Callable[[Transaction, str, Operation], Entry | None],
) -> Iterator[Entry]:
    """Describes each operation in an index. One that cannot be read is left out, with a warning."""
    tx, warn_once = None, cache(warn)
    for entries in indexes.pages(engine.ledger, index, run_id):
        for entry in entries:
            run, operation = indexes.split(entry)
            if tx is None or tx.run.id != run:
                tx = Transaction(engine.new_snapshot(run))
            found = None
            with suppress(RunGone), passing_over(run, warn_once):
                if (op := tx.read(operation)) and tx.run.program:
                    found = describe(tx, operation, op)
            if found is not None:
                yield found
