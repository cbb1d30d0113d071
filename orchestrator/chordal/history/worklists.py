"""What waits for a person, across the fleet: unsettled effects and decisions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from threading import Lock
from typing import Any, TypeVar

import msgspec
from cachetools import LRUCache, cached

from chordal.engine.engine import Engine
from chordal.history.commands import command, output_options
from chordal.history.conflicts import open_conflicts
from chordal.history.labels import Label, label_of
from chordal.history.live import LiveView
from chordal.history.open_operations import OpenOperation, open_operations, readable
from chordal.rules import approvals
from chordal.rules.actions import shown_digest
from chordal.rules.attempts.claims import key_seed
from chordal.rules.effects.reconciliation import is_unsettled
from chordal.rules.transaction import Transaction
from chordal_shared import identities
from chordal_shared.errors import Failure, Refused
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.operation_id import iteration_of, key_label, node_of, step_of
from chordal_shared.model.plan import Node, Port
from chordal_shared.model.records import Asking, Operation

_REMEMBERED_NODES = 60_000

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
    since: datetime | None = None
    """When it became unknown."""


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
    since: datetime | None = None
    """When it was put. None if Chordal 0.1.0 put it."""
    name: str | None = None
    description: str | None = None
    """It and `name` are the node's."""


Entry = TypeVar("Entry", UnsettledEffect, Question)


def unsettled_effects(engine: Engine, run_id: str | None = None) -> Iterator[UnsettledEffect]:
    yield from readable(open_operations(engine, "effects", run_id), partial(as_effect, engine.ledger.now()))
    yield from conflicts(engine.ledger, run_id)


def as_effect(now: float, one: OpenOperation) -> UnsettledEffect | None:
    tx, operation, op = Transaction(one.run), one.id, one.read()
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
        key=key_of(tx, operation, op),
        status=effect.status,
        command=command("resolve", tx.run.id, operation, options=f"({choice} | --failed) --reason TEXT"),
        target=target_of(node, op),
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
        since=approvals.as_time(effect.since) if effect.since else None,
    )


def key_of(tx: Transaction, operation: str, op: Operation) -> str:
    return identities.idempotency_key(key_seed(tx, operation, op.generation))


def target_of(node: Node, op: Operation) -> str | None:
    """What the step says that it acts on, or else the step's name."""
    return (op.effect and op.effect.target) or (op.sub_call.impl if op.sub_call else node.impl)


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


def questions(engine: Engine, run_id: str | None = None, *, with_inputs: bool = True) -> Iterator[Question]:
    """The questions that wait. Without their inputs, they have no name or description either."""
    describe = partial(as_question, engine, cache(engine.ledger.now), with_inputs=with_inputs)
    return readable(open_operations(engine, "inbox", run_id), describe)


def as_question(
    engine: Engine, now: Callable[[], float], one: OpenOperation, *, with_inputs: bool = True
) -> Question | None:
    run, operation, op = one.run.id, one.id, one.read()
    if op.waiting != "person":
        return None
    node, label = about(engine, one) if with_inputs else (one.run.program.locate(operation).node, Label())
    asking, ports = op.asking or Asking(), approvals.asked_ports(node)
    pending = [PendingEscalation(approvals.as_time(at), to) for at, to in asking.escalations if at > now()]
    return Question(
        approvers=approvals.approvers_at(asking, now()),
        barred=approvals.barred(one.run.head, node),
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
        workflow=one.run.head.workflow,
        since=approvals.as_time(asking.since) if asking.since else None,
        name=label.name,
        description=label.description,
    )


@cached(LRUCache(_REMEMBERED_NODES), key=lambda _, one: (one.run.head.plan, one.id), lock=Lock())
def about(engine: Engine, one: OpenOperation) -> tuple[Node, Label]:
    """An operation's node and its label. A search meets more plans than a process keeps whole."""
    ref = one.run.program.locate(one.id)
    with suppress(LookupError, SyntaxError, ValueError):  # Damaged documents must not hide a question.
        return ref.node, label_of(LiveView(engine, one.run.id, one.run.texts), ref)
    return ref.node, Label()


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
