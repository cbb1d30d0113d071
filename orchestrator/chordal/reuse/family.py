"""A family: a run and its resumes and forks, which share idempotency keys."""

import msgspec

from chordal.engine.engine import Engine
from chordal.history.cancellation import EffectsLeft
from chordal.history.conflicts import conflicts_of
from chordal.history.runs import read_run
from chordal.history.view import RunView
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Refused
from chordal_shared.ledger import runs
from chordal_shared.model.fields import FAMILY


def members_of(engine: Engine, first_run: str) -> tuple[str, ...]:
    """The family's runs, from the first."""
    text = runs.shared_fields(engine.ledger, [FAMILY + first_run])[0]
    return msgspec.json.decode(text, type=tuple[str, ...]) if text else (first_run,)


def join(tx: Transaction, earlier: tuple[str, ...]) -> None:
    """Adds the transaction's run to a family. Raises `Refused` if another has joined since `earlier`."""
    members = tx.read_field(FAMILY + earlier[0], tuple[str, ...]) or earlier[:1]
    if members != earlier and tx.run.id not in members:
        raise Refused(f"run {members[-1]!r} has just carried {earlier[0]!r} on", code="CH-1041")
    tx.set(FAMILY + earlier[0], (*earlier, tx.run.id))


def risk_in_family(engine: Engine, run_id: str) -> str | None:
    """Why starting afresh could repeat an effect of another member, though this run's record shows none."""
    members = members_of(engine, read_run(engine, run_id, lambda view: view.head.first_run))
    if run_id not in members:
        return None
    for member in members:
        for conflict in conflicts_of(engine.ledger, member):
            name = conflict.operation
            return f"a new run could repeat the effect of {name!r}, in conflict in run {member!r}"
    why = None if members[-1] == run_id else read_run(engine, members[-1], _risk_in)
    return why and f"run {members[-1]!r} has carried it on, and {why}"


def _risk_in(view: RunView) -> str | None:
    if view.evidence == "removed":
        return "its evidence has been removed"
    return EffectsLeft(view).risk if view.result() else "it has not ended yet"
