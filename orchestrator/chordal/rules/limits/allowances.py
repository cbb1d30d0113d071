"""The fleet's side of a limit: how much of it is in use, and who is next.

Every run competes for an allowance's record, so it is changed mostly in short writes of the fleet's own. It
has a waiting list for each priority lane. A run appends to one, which conflicts with nobody, and is told by
a deferred task when its permit is granted. The lanes take turns, the higher ones more often, so none starves.

A permit counts against concurrency from its grant until it is returned. Against a rate it counts from its
grant until one period after its step has started, since the step may start at any moment in between.
"""

import math
from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from chordal.rules.operations.routing import BULK, HIGH, HUGE, LOW, NORMAL
from chordal.rules.transaction import Transaction
from chordal_shared.model.deferred import FLEET, AcceptPermit, CountStart, GrantPermits
from chordal_shared.model.fields import allowance_of, item_field, permit_list_field
from chordal_shared.model.offers import LANES
from chordal_shared.model.plan import Limit
from chordal_shared.model.records import Record

_TURNS = (HIGH, NORMAL, HIGH, BULK, HIGH, NORMAL, HIGH, LOW, HIGH, NORMAL, HIGH, BULK, HIGH, NORMAL, HUGE)
_MOST_AT_ONCE = 32
_BUCKETS_IN_A_PERIOD = 100
_TIMER_ROUNDING = 0.002


class Permit(Record, frozen=True):
    """An operation's share of an allowance. It is `counted` once its start counts against the rate."""

    run: str
    operation: str
    terms: Limit
    urgent: bool = False
    stage: Literal["waiting", "granted", "counted"] = "waiting"
    counted_at: float = 0.0


class Allowance(Record, frozen=True):
    """One limit at one value of its key. It is removed once it has nothing to remember."""

    held: int = 0
    uncounted: int = 0
    """Permits whose steps may start at any moment."""
    spent: tuple[tuple[float, int], ...] = ()
    """How many starts cease to count at each time, soonest first."""
    paused_until: float = 0.0
    served: tuple[int, ...] = (0,) * len(LANES)
    """How many items of each lane's waiting list have been dealt with."""
    turn: int = 0
    """The position in `_TURNS` of the lane that is served next."""

    def as_of(self, now: float) -> "Allowance":
        spent = tuple(bucket for bucket in self.spent if bucket[0] > now)
        return replace(self, spent=spent, paused_until=self.paused_until if self.paused_until > now else 0.0)

    def opens_at(self, terms: Limit) -> float:
        """When there is next room: zero if there is now, and infinity if time alone will not make any."""
        if terms.concurrency is not None and self.held >= terms.concurrency:
            return math.inf
        if terms.rate is not None and self.uncounted + sum(count for _, count in self.spent) >= terms.rate:
            return max(self.spent[0][0], self.paused_until) if self.spent else math.inf
        return self.paused_until

    def granting(self, terms: Limit) -> "Allowance":
        return replace(self, held=self.held + 1, uncounted=self.uncounted + (terms.rate is not None))

    def counting(self, terms: Limit, now: float) -> "Allowance":
        # Starts close together share the latest one's time, so that the record does not grow with the rate.
        until, bucket, spent = now + terms.per, terms.per / _BUCKETS_IN_A_PERIOD, self.spent
        if spent and (until < spent[-1][0] or until // bucket == spent[-1][0] // bucket):
            spent = (*spent[:-1], (max(until, spent[-1][0]), spent[-1][1] + 1))
        else:
            spent = (*spent, (until, 1))
        return replace(self, uncounted=self.uncounted - 1, spent=spent)


def enqueue(tx: Transaction, field: str, permit: Permit, lane: int) -> None:
    """Puts a permit on its allowance's waiting list."""
    allowance = allowance_of(field)
    tx.set(field, permit)
    tx.append(permit_list_field(allowance, lane), field)
    _grant_in_later_write(tx, allowance)


def take_at_once(tx: Transaction, permits: dict[str, Permit]) -> bool:
    """Grants all the permits, if each has room and nobody waits for it. Otherwise grants none."""
    now = tx.run.now()
    allowances = {field: _read(tx, allowance_of(field), now) for field in permits}
    for field, allowance in allowances.items():
        lists = [permit_list_field(allowance_of(field), lane) for lane in range(len(LANES))]
        tx.read_fields(lists)
        if allowance.opens_at(permits[field].terms) or any(tx.read_field(waiting, int) for waiting in lists):
            return False
    for field, permit in permits.items():
        tx.set(field, replace(permit, stage="granted"))
        tx.set(allowance_of(field), allowances[field].granting(permit.terms))
    return True


def grant_permits(tx: Transaction, field: str) -> None:
    """Grants permits while there is room, to the lanes by turns and within a lane in order of arrival."""
    now = tx.run.now()
    allowance = _read(tx, field, now)
    for _ in range(_MOST_AT_ONCE):
        waiter = _next_waiter(tx, field, allowance)
        if waiter is None:
            _tidy_up(tx, field, allowance, now)
            return
        turn, item, permit_field = waiter
        if permit := tx.read_field(permit_field, Permit):
            if opens_at := allowance.opens_at(permit.terms):
                tx.set(field, allowance)
                _look_again(tx, field, opens_at - now)
                return
            allowance = allowance.granting(permit.terms)
            tx.set(permit_field, replace(permit, stage="granted"))
            tx.do_in_later_write(AcceptPermit(permit.operation, permit_field, permit.urgent), run=permit.run)
        tx.set(item, None)
        served = tuple(count + (lane == _TURNS[turn]) for lane, count in enumerate(allowance.served))
        allowance = replace(allowance, served=served, turn=(turn + 1) % len(_TURNS))
    tx.set(field, allowance)
    tx.do_in_later_write(GrantPermits(field), run=FLEET)


def count_start(tx: Transaction, field: str) -> None:
    """Counts a permit's step against the rate, as having started now."""
    permit = tx.read_field(field, Permit)
    if permit and permit.stage == "granted" and permit.terms.rate is not None:
        now, allowance = tx.run.now(), allowance_of(field)
        tx.set(field, replace(permit, stage="counted", counted_at=now))
        tx.set(allowance, _read(tx, allowance, now).counting(permit.terms, now))
        _grant_in_this_write(tx, allowance)


def return_permits(
    tx: Transaction, permits: Sequence[str], started: bool, seconds: float | None = None
) -> None:
    """Takes permits back, or off their waiting lists. `seconds` is for how long the step ran."""
    tx.read_fields(permits)
    for field in permits:
        if seconds is not None:
            _recount_if_late(tx, field, seconds)
        if started:
            count_start(tx, field)
        permit = tx.read_field(field, Permit)
        if permit is None:
            continue
        tx.set(field, None)
        if permit.stage == "waiting":
            # This leaves the contended record unread, since a cancellation may withdraw thousands.
            _grant_in_later_write(tx, allowance_of(field))
            continue
        tx.cancel_timer(CountStart(field), run=FLEET)
        allowance = tx.read_field(allowance_of(field), Allowance) or Allowance()
        unused = permit.stage == "granted" and permit.terms.rate is not None
        allowance = replace(allowance, held=allowance.held - 1, uncounted=allowance.uncounted - unused)
        tx.set(allowance_of(field), allowance)
        _grant_in_this_write(tx, allowance_of(field))


def pause(tx: Transaction, permit_field: str, seconds: float) -> None:
    """Grants no more of a permit's allowance for a while."""
    now, field = tx.run.now(), allowance_of(permit_field)
    allowance = _read(tx, field, now)
    tx.set(field, replace(allowance, paused_until=max(allowance.paused_until, now + seconds)))
    tx.do_in_later_write(GrantPermits(field), run=FLEET)


def paused_for(tx: Transaction, permit_field: str) -> float:
    """The seconds left of a pause. Unchecked: one that begins meanwhile came just after the claim."""
    field = allowance_of(permit_field)
    tx.preload((field,))
    allowance = tx.peek(field, Allowance)
    if allowance is None or not allowance.paused_until:
        return 0.0
    left = allowance.paused_until - tx.run.now()
    return left + _TIMER_ROUNDING if left > 0 else 0.0


def _recount_if_late(tx: Transaction, field: str, seconds: float) -> None:
    """Counts a start again if its slot was held up, and so began the step after it was counted."""
    permit = tx.read_field(field, Permit)
    if permit and permit.stage == "counted" and (began := tx.run.now() - seconds) > permit.counted_at:
        allowance = _read(tx, allowance_of(field), began)
        again = replace(allowance, uncounted=allowance.uncounted + 1)
        tx.set(allowance_of(field), again.counting(permit.terms, began))


def _next_waiter(tx: Transaction, field: str, allowance: Allowance) -> tuple[int, str, str] | None:
    """The turn, the list item and the permit's field of whoever is served next."""
    heads = [
        item_field(permit_list_field(field, lane), served + 1) for lane, served in enumerate(allowance.served)
    ]
    tx.read_fields(heads)
    for turn in (*range(allowance.turn, len(_TURNS)), *range(allowance.turn)):
        head = heads[_TURNS[turn]]
        if permit_field := tx.read_field(head, str):
            return turn, head, permit_field
    return None


def _tidy_up(tx: Transaction, field: str, allowance: Allowance, now: float) -> None:
    """Removes the waiting lists, which the commit checks are empty, and the allowance if it is unused."""
    for lane, served in enumerate(allowance.served):
        if served:
            tx.set(permit_list_field(field, lane), None)
    allowance = replace(allowance, served=Allowance().served, turn=0)
    forgotten_at = max([allowance.paused_until, *(until for until, _ in allowance.spent[-1:])])
    tx.set(field, allowance if allowance.held or forgotten_at else None)
    _look_again(tx, field, forgotten_at - now if forgotten_at and not allowance.held else math.inf)


def _look_again(tx: Transaction, field: str, seconds: float) -> None:
    if seconds < math.inf:
        tx.set_timer(seconds + _TIMER_ROUNDING, GrantPermits(field), run=FLEET)
    else:
        tx.cancel_timer(GrantPermits(field), run=FLEET)


def _grant_in_this_write(tx: Transaction, field: str) -> None:
    if GrantPermits(field) not in tx.pending:
        tx.do_in_this_write(GrantPermits(field))


def _grant_in_later_write(tx: Transaction, field: str) -> None:
    # The same follow-up twice in one write is recorded once, so this only saves sending it twice.
    if (FLEET, GrantPermits(field)) not in tx.outbox.later_tasks[-_MOST_AT_ONCE:]:
        tx.do_in_later_write(GrantPermits(field), run=FLEET)


def _read(tx: Transaction, field: str, now: float) -> Allowance:
    return (tx.read_field(field, Allowance) or Allowance()).as_of(now)
