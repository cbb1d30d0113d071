"""Finds the covered effects of earlier runs that a resume or a fork stopped short of, and so did not undo.

A compensator reads its node's outputs and those before it, so it can run only for a node that was reached.
"""

from chordal.rules.graph_index import CALL
from chordal.rules.operations.left_in_place import INHERITED, NOT_UNDONE
from chordal.rules.reuse.inheritance import latest_round_of, past_of
from chordal.rules.transaction import BATCH, Transaction
from chordal_shared.errors import Failure
from chordal_shared.model.lifecycle import COMPENSATED, SUCCEEDED
from chordal_shared.model.prior_results import PAST, PriorResult
from chordal_shared.model.records import ERRORS, Error, Operation, item_field


def check(tx: Transaction, done: int) -> int | None:
    """Looks at the next batch, once all compensators have run. Returns how far it got, or None at the end."""
    length = tx.count(INHERITED) if tx.run.head.lineage else 0
    if done >= length:
        return None
    end = min(length, done + BATCH)
    fields = [item_field(INHERITED, position + 1) for position in range(done, end)]
    tx.preload(fields)
    names = [tx.peek(field, str) or "" for field in fields]
    tx.preload([*names, *(PAST + name for name in names)])
    for name in names:
        past, step = past_of(tx, name), latest_round_of(tx, name.partition(CALL)[0])
        effect, record = past.effect or past.applied, tx.peek_settled(step)
        if effect and not _is_accounted_for(past, record, tx.peek_settled(name) if CALL in name else record):
            tx.set(NOT_UNDONE, True)
            had = "may have had" if effect.doubt else "had"
            message = (
                f"{name} was not undone: it {had} its effect in run {effect.run!r}, "
                "and this run stopped before taking it over"
            )
            tx.append(ERRORS, Error(name, step.rpartition("/")[2], 0, Failure("CH-4104", message)))
    return end


def _is_accounted_for(past: PriorResult, step: Operation | None, own: Operation | None) -> bool:
    """Whether this run has made the effect its own, or has shown that there was none."""
    if step and (step.state in (SUCCEEDED, COMPENSATED) or step.maybe_applied):
        return True
    return bool(past.effect and own and own.effect and own.effect.is_proven_absent)
