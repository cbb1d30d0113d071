"""Finds the covered effects of earlier runs that a resume or a fork stopped short of, and so did not undo.

A compensator reads its node's outputs and those before it, so it can run only for a node that was reached.
"""

from chordal.rules.reuse.inheritance import latest_id_of, prior_of
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Failure
from chordal_shared.model.fields import COVERED_EARLIER, ERRORS, NOT_UNDONE, PRIOR_RESULT
from chordal_shared.model.lifecycle import COMPENSATED, SUCCEEDED
from chordal_shared.model.operation_id import is_call, split_id, step_of
from chordal_shared.model.plan import MOST_IN_A_WRITE
from chordal_shared.model.prior_results import PriorResult
from chordal_shared.model.records import Error, Operation


def check(tx: Transaction, done: int) -> int | None:
    """Looks at the next batch, once all compensators have run. Returns how far it got, or None at the end."""
    length = tx.peek_count(COVERED_EARLIER) if tx.run.head.lineage else 0
    if done >= length:
        return None
    end = min(length, done + MOST_IN_A_WRITE)
    names = tx.peek_items(COVERED_EARLIER, done, end)
    tx.preload([*names, *(PRIOR_RESULT + name for name in names)])
    for name in names:
        prior, step = prior_of(tx, name), latest_id_of(tx, step_of(name))
        effect, record = prior.effect or prior.applied, tx.peek_settled(step)
        if effect and not _is_accounted_for(
            prior, record, tx.peek_settled(name) if is_call(name) else record
        ):
            tx.set(NOT_UNDONE, True)
            had = "may have had" if effect.doubt else "had"
            message = (
                f"{name} was not undone: it {had} its effect in run {effect.run!r}, "
                "and this run stopped before taking it over"
            )
            tx.append(ERRORS, Error(name, split_id(step)[1], 0, Failure("CH-4104", message)))
    return end


def _is_accounted_for(prior: PriorResult, step: Operation | None, own: Operation | None) -> bool:
    """Whether this run has made the effect its own, or has shown that there was none."""
    if step and (step.state in (SUCCEEDED, COMPENSATED) or step.maybe_applied):
        return True
    return bool(prior.effect and own and own.effect and own.effect.is_proven_absent)
