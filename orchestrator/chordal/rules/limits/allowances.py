"""The fleet's side of a limit: how much of it is in use, and who is next.

Every run competes for an allowance's record, so only short writes of the fleet's own read it. A run joins
a line by appending to it, which conflicts with nobody, and is told by a chore when its permit is granted.
"""

import math
from typing import Literal

from msgspec.structs import replace

from chordal.rules.operations.routing import BULK, HIGH, HUGE, LOW, NORMAL
from chordal.rules.transaction import Transaction
from chordal_shared.model.offers import LANES
from chordal_shared.model.plan import Limit
from chordal_shared.model.records import Record, item_field

_TURNS = (HIGH, NORMAL, HIGH, BULK, HIGH, NORMAL, HIGH, LOW, HIGH, NORMAL, HIGH, BULK, HIGH, NORMAL, HUGE)
_MOST_AT_ONCE = 32
_GRAINS_IN_A_PERIOD = 100
_TIMER_ROUNDING = 0.002


class Permit(Record, frozen=True):
    """Its field is its allowance's, a newline, and text of its own. `counted` means against the rate."""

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
    turn: int = 0

    def as_of(self, now: float) -> "Allowance":
        spent = tuple(grain for grain in self.spent if grain[0] > now)
        return replace(self, spent=spent, paused_until=self.paused_until if self.paused_until > now else 0.0)

    def opens_at(self, terms: Limit) -> float:
        """Zero if there is room. Infinity if time alone will not make any."""
        if terms.concurrency is not None and self.held >= terms.concurrency:
            return math.inf
        if terms.rate is not None and self.uncounted + sum(count for _, count in self.spent) >= terms.rate:
            return max(self.spent[0][0], self.paused_until) if self.spent else math.inf
        return self.paused_until

    def granting(self, terms: Limit) -> "Allowance":
        return replace(self, held=self.held + 1, uncounted=self.uncounted + (terms.rate is not None))

    def counting(self, terms: Limit, now: float) -> "Allowance":
        # Starts close together share the latest one's time, so that the record does not grow with the rate.
        until, grain, spent = now + terms.per, terms.per / _GRAINS_IN_A_PERIOD, self.spent
        if spent and (until < spent[-1][0] or until // grain == spent[-1][0] // grain):
            spent = (*spent[:-1], (max(until, spent[-1][0]), spent[-1][1] + 1))
        else:
            spent = (*spent, (until, 1))
        return replace(self, uncounted=self.uncounted - 1, spent=spent)


def join(tx: Transaction, field: str, permit: Permit, lane: int) -> None:
    allowance = _allowance_of(field)
    tx.set(field, permit)
    tx.append(_line(allowance, lane), field)
    _admit_afterwards(tx, allowance)


def take_at_once(tx: Transaction, permits: dict[str, Permit]) -> bool:
    """All of them, if each has room and nobody waits for it; otherwise none."""
    now = tx.run.now()
    allowances = {field: _read(tx, _allowance_of(field), now) for field in permits}
    for field, allowance in allowances.items():
        lines = [_line(_allowance_of(field), lane) for lane in range(len(LANES))]
        tx.read_fields(lines)
        if allowance.opens_at(permits[field].terms) or any(tx.read_field(line, int) for line in lines):
            return False
    for field, permit in permits.items():
        tx.set(field, replace(permit, stage="granted"))
        tx.set(_allowance_of(field), allowances[field].granting(permit.terms))
    return True


def admit(tx: Transaction, field: str) -> None:
    """Grants permits while there is room, to the lanes by turns and within a lane in order of arrival."""
    now = tx.run.now()
    allowance = _read(tx, field, now)
    for _ in range(_MOST_AT_ONCE):
        waiter = _next_in_line(tx, field, allowance)
        if waiter is None:
            _rest(tx, field, allowance, now)
            return
        turn, item, permit_field = waiter
        if permit := tx.read_field(permit_field, Permit):
            if opens_at := allowance.opens_at(permit.terms):
                tx.set(field, allowance)
                _look_again(tx, field, opens_at - now)
                return
            allowance = allowance.granting(permit.terms)
            tx.set(permit_field, replace(permit, stage="granted"))
            tx.afterwards("permitted", permit.operation, permit_field, permit.urgent, run=permit.run)
        tx.set(item, None)
        served = tuple(count + (lane == _TURNS[turn]) for lane, count in enumerate(allowance.served))
        allowance = replace(allowance, served=served, turn=(turn + 1) % len(_TURNS))
    tx.set(field, allowance)
    tx.afterwards("admit", field, run="")


def count_start(tx: Transaction, field: str) -> None:
    """The permit's step has started by now."""
    permit = tx.read_field(field, Permit)
    if permit and permit.stage == "granted" and permit.terms.rate is not None:
        now, allowance = tx.run.now(), _allowance_of(field)
        tx.set(field, replace(permit, stage="counted", counted_at=now))
        tx.set(allowance, _read(tx, allowance, now).counting(permit.terms, now))
        _admit_next(tx, allowance)


def release(tx: Transaction, fields: list[str], started: bool, seconds: float | None = None) -> None:
    """Gives permits back, or withdraws them from their lines. `seconds` is for how long the step ran."""
    tx.read_fields(fields)
    for field in fields:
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
            _admit_afterwards(tx, _allowance_of(field))
            continue
        tx.after(None, "count-start", field, run="")
        allowance = tx.read_field(_allowance_of(field), Allowance) or Allowance()
        unused = permit.stage == "granted" and permit.terms.rate is not None
        allowance = replace(allowance, held=allowance.held - 1, uncounted=allowance.uncounted - unused)
        tx.set(_allowance_of(field), allowance)
        _admit_next(tx, _allowance_of(field))


def pause(tx: Transaction, permit_field: str, seconds: float) -> None:
    now, field = tx.run.now(), _allowance_of(permit_field)
    allowance = _read(tx, field, now)
    tx.set(field, replace(allowance, paused_until=max(allowance.paused_until, now + seconds)))
    tx.afterwards("admit", field, run="")


def paused_for(tx: Transaction, permit_field: str) -> float:
    """Not checked at commit: a pause that begins meanwhile is one that came just after the claim."""
    field = _allowance_of(permit_field)
    tx.preload((field,))
    allowance = tx.peek(field, Allowance)
    if allowance is None or not allowance.paused_until:
        return 0.0
    left = allowance.paused_until - tx.run.now()
    return left + _TIMER_ROUNDING if left > 0 else 0.0


def _recount_if_late(tx: Transaction, field: str, seconds: float) -> None:
    """A slot that was held up may have started the step after its start was counted."""
    permit = tx.read_field(field, Permit)
    if permit and permit.stage == "counted" and (began := tx.run.now() - seconds) > permit.counted_at:
        allowance = _read(tx, _allowance_of(field), began)
        again = replace(allowance, uncounted=allowance.uncounted + 1)
        tx.set(_allowance_of(field), again.counting(permit.terms, began))


def _next_in_line(tx: Transaction, field: str, allowance: Allowance) -> tuple[int, str, str] | None:
    heads = [item_field(_line(field, lane), served + 1) for lane, served in enumerate(allowance.served)]
    tx.read_fields(heads)
    for turn in (*range(allowance.turn, len(_TURNS)), *range(allowance.turn)):
        head = heads[_TURNS[turn]]
        if permit_field := tx.read_field(head, str):
            return turn, head, permit_field
    return None


def _rest(tx: Transaction, field: str, allowance: Allowance, now: float) -> None:
    """Nobody waits. The commit checks that, so the lines can be removed."""
    for lane, served in enumerate(allowance.served):
        if served:
            tx.set(_line(field, lane), None)
    allowance = replace(allowance, served=Allowance().served, turn=0)
    forgotten_at = max([allowance.paused_until, *(until for until, _ in allowance.spent[-1:])])
    tx.set(field, allowance if allowance.held or forgotten_at else None)
    _look_again(tx, field, forgotten_at - now if forgotten_at and not allowance.held else math.inf)


def _look_again(tx: Transaction, field: str, seconds: float) -> None:
    tx.after(seconds + _TIMER_ROUNDING if seconds < math.inf else None, "admit", field, run="")


def _admit_next(tx: Transaction, field: str) -> None:
    if ("admit", (field,)) not in tx.agenda:
        tx.then("admit", field)


def _admit_afterwards(tx: Transaction, field: str) -> None:
    # The same follow-up twice in one write is recorded once, so this only saves sending it twice.
    if ("", "admit", (field,)) not in tx.outbox.follow_ups[-_MOST_AT_ONCE:]:
        tx.afterwards("admit", field, run="")


def _read(tx: Transaction, field: str, now: float) -> Allowance:
    return (tx.read_field(field, Allowance) or Allowance()).as_of(now)


def _allowance_of(permit_field: str) -> str:
    return permit_field.partition("\n")[0]


def _line(allowance_field: str, lane: int) -> str:
    return f"{allowance_field}|{lane}"
