"""What a run's steps charge, and the pause that follows when its budget is spent.

Redis adds up the charges, so slots do not conflict over them. A commit goes by the sum that its process last
heard of, and requires that the true sum too stays below the budget. So the write whose charge reaches the
budget is always the one that pauses the run, and it starts no further step.
"""

import math
from collections.abc import Mapping
from decimal import Decimal

from chordal.rules.graph_index import OperationRef
from chordal.rules.operations.halts import own_halt
from chordal.rules.transaction import Transaction
from chordal_shared import amounts
from chordal_shared.model import events
from chordal_shared.model.fields import BUDGET, OUT_OF_BUDGET, PAUSE, RESULT, SPENT
from chordal_shared.model.records import RunResult

Amounts = Mapping[str, Decimal]
_SUMS = dict[str, str]
_BUDGET = dict[str, Decimal]


def begin(tx: Transaction, budget: Amounts, spent: Amounts) -> None:
    """Gives a new run its budget, and what its family has spent."""
    if spent:
        tx.set(SPENT, {unit: f"{amount:.{amounts.PLACES}f}" for unit, amount in spent.items()})
    if budget:
        tx.set(BUDGET, dict(budget))
        if why := exhaustion(budget, spent):
            pause(tx, why)


def charge(tx: Transaction, operation: str, attempt: int, charges: Amounts) -> None:
    """Adds what an attempt, a call or a probe has charged, and pauses the run if its budget is spent."""
    tx.record(operation, events.ChargedEvent({unit: f"{each:f}" for unit, each in charges.items()}), attempt)
    outbox = tx.outbox
    outbox.charges = amounts.added(outbox.charges, charges)
    if not (budget := tx.read_field(BUDGET, _BUDGET)):
        return
    if why := exhaustion(budget, amounts.added(amounts.read_amounts(tx.guess(SPENT, _SUMS)), outbox.charges)):
        pause(tx, why)
        return
    for unit in charges.keys() & budget.keys():
        outbox.most_spent[unit] = amounts.EXACT.subtract(budget[unit], outbox.charges[unit])


def note_usage(tx: Transaction, step: OperationRef, charges: Amounts) -> None:
    """Keeps what a running step or its call has used, to correct its weights when its permits go back."""
    if units := {limit.unit for limit in step.node.limits if limit.weight} & charges.keys():
        op = tx.edit(step.id)
        usage = op.usage or {}
        op.usage = {**usage, **{unit: usage.get(unit, 0) + math.ceil(charges[unit]) for unit in units}}


def pause(tx: Transaction, why: str) -> None:
    """Pauses the run for its budget. One that is stopping is left to undo its work, whatever that costs."""
    if tx.read_field(OUT_OF_BUDGET, bool) is not None or own_halt(tx, "") or tx.read_field(RESULT, RunResult):
        return
    tx.set(OUT_OF_BUDGET, not tx.read_field(PAUSE, bool))
    tx.set(PAUSE, True)
    tx.record("", events.PauseEvent("its budget", why))
    tx.outbox.notices.append(("out_of_budget", ""))


def is_paused_for_budget(tx: Transaction) -> bool:
    return tx.read_field(OUT_OF_BUDGET, bool) is not None and bool(tx.read_field(PAUSE, bool))


def read_exhaustion(tx: Transaction) -> str | None:
    """As `exhaustion`, by checked reads."""
    return exhaustion(read_budget(tx), amounts.read_amounts(tx.read_field(SPENT, _SUMS)))


def read_budget(tx: Transaction) -> dict[str, Decimal]:
    return tx.read_field(BUDGET, _BUDGET) or {}


def exhaustion(budget: Amounts, spent: Amounts) -> str | None:
    """Says which part of the budget is spent, if any is."""
    parts = [
        f"{spent.get(unit, Decimal(0)):,f} of its budget of {most:,f}" + f" {unit}" * (unit != amounts.COST)
        for unit, most in budget.items()
        if spent.get(unit, 0) >= most
    ]
    return f"it has spent {' and '.join(parts)}" if parts else None
