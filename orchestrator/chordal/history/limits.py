"""Says why an operation has no permit, and what a run has spent."""

from collections import Counter
from decimal import Decimal

from chordal.history.view import RunView
from chordal.language.planning.terms import limit_in_words
from chordal.rules.allowances import limits_in_order
from chordal.rules.approvals import TIME_FORMAT, as_time
from chordal_shared.amounts import decode_amounts
from chordal_shared.ledger import permits
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.fields import BUDGET, SPENT, allowance_of
from chordal_shared.model.plan import Node
from chordal_shared.model.records import Operation

_HOLDERS_READ = 200
_RUNS_NAMED = 3


def why_no_permit(ledger: Ledger, node: Node, op: Operation) -> str:
    """Names the limit that the operation waits for, and what is using it up."""
    held_or_wanted = list(zip(op.permits, limits_in_order(node), strict=True))
    waited_for = (pair for pair in held_or_wanted if permits.is_waiting(ledger, pair[0]))
    field, limit = next(waited_for, held_or_wanted[-1])
    allowance, now = permits.read_allowance(ledger, allowance_of(field)), ledger.now()
    causes = []
    if allowance.paused_until > now:
        causes.append(
            f"the remote system asked for a pause until {as_time(allowance.paused_until):{TIME_FORMAT}}"
        )
    if limit.rate and (used := allowance.uncounted + sum(n for until, n in allowance.spent if until > now)):
        causes.append(f"{used:,.0f} of its rate is used")
    if holders := permits.holders(ledger, allowance_of(field), _HOLDERS_READ):
        causes.append(f"it is held by {_listed(holders, is_whole=len(holders) >= allowance.held)}")
    if allowance.waiting > 1:
        causes.append(f"{allowance.waiting:,.0f} steps wait")
    return f"room for {node.id!r} under {limit_in_words(limit)}" + f": {'; '.join(causes)}" * bool(causes)


def _listed(holders: list[tuple[str, str]], *, is_whole: bool) -> str:
    counts, first = Counter(run for run, _ in holders), dict(reversed(holders))
    named = [
        f"{first[run]}{f' and {count - 1:,} more' * (count > 1)} in run {run}"
        for run, count in counts.most_common(_RUNS_NAMED)
    ]
    return ", ".join(named) + ", and others" * (len(counts) > _RUNS_NAMED or not is_whole)


def spending_of(view: RunView) -> tuple[dict[str, Decimal], dict[str, Decimal]]:
    """A run's budget, and what it has spent."""
    budget, spent = view.fields((BUDGET, SPENT))
    return decode_amounts(budget), decode_amounts(spent)
