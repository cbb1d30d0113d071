"""What a slot's process holds, and so what more it may claim.

A process runs one plain step at a time, and beside it up to `async_slots` steps that overlap. Two things
narrow that. It has one at-most-once intent open at a time, so that a crash gives a person one effect to
settle. And a step that was lost among others bounds how many its process holds, which is how the one that
kills its process is told from the rest.
"""

from collections.abc import Iterable, Sequence

import msgspec

from chordal.rules.attempts import claims
from chordal.rules.attempts.claims import Catalog, Claim
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Fault
from chordal_shared.model.attempt import Contract, Report
from chordal_shared.model.lifecycle import READY
from chordal_shared.model.offers import Ticket

_MOST_INPUT_BYTES = 32 * 1024 * 1024
"""Once its overlapping steps' inputs add up to this much JSON, a process starts no more of them."""


class Need(msgspec.Struct, frozen=True, gc=False):
    """What an attempt would ask of its process."""

    overlaps: bool
    may_share: bool = False
    """For a plain step: whether it may be claimed along with others, and run in their batch."""
    is_at_most_once: bool = False
    company: int = 0
    """The most steps that the process may hold with it, itself included. Zero for any number."""


def is_at_most_once(contract: Contract) -> bool:
    return not contract.idempotent and contract.guarantee == "at-most-once"


def need_of(tx: Transaction, ticket: Ticket, catalog: Catalog) -> Need | None:
    """None if claiming the ticket would start nothing."""
    operation, fence = ticket
    need = None
    if not tx.enter("claim", *ticket) and (op := tx.read(operation)) and claims.is_claimable(op, fence):
        ref = tx.locate(operation)
        try:
            terms = catalog.terms(claims.node_to_run(ref, op))
        except Fault:
            terms = None
        if terms is None:
            pass
        elif op.state != READY and op.effect and op.effect.next == "ask":
            need = Need(terms.probe_overlaps)
        else:
            contract = terms.contract
            shares = not terms.overlaps and op.state == READY and claims.may_share_commit(ref, op, contract)
            need = Need(terms.overlaps, shares, is_at_most_once(contract) or op.reserves_intent, op.company)
    tx.leave()
    return need


class Capacity:
    """Counts a step from when a rule claims it until it ends, and an intent until its report is written."""

    def __init__(self, async_slots: int) -> None:
        self.plain = self.overlapping = 0
        self.may_block = True
        """Whether the main thread is at hand to run a plain step."""
        self.intents: set[object] = set()
        """The at-most-once claims, and a call that is about to be one."""
        self.calls_wait = False
        """Whether a call waits for those intents to close. It goes before any new step."""
        self._async_slots, self._input_bytes = async_slots, 0
        self._unshared: Claim | None = None
        self._alone: Claim | None = None
        self._by_company: dict[int, set[Claim]] = {}

    @property
    def held(self) -> int:
        return self.plain + self.overlapping

    @property
    def room(self) -> int:
        """How many more overlapping steps it could start."""
        room = self._async_slots - self.overlapping if self._input_bytes < _MOST_INPUT_BYTES else 0
        return max(min(room, min(self._by_company) - self.held), 0) if self._by_company else room

    def has_company_for(self, company: int = 0) -> bool:
        """Whether one more step would be too many neither for itself nor for any that is held."""
        return all(self.held < most for most in (company, *self._by_company) if most)

    def admits(self, need: Need, closing: Iterable[tuple[Claim, Report]] = ()) -> bool:
        """Whether such a step may be claimed in the write that commits the `closing` reports."""
        if (need.company or self._by_company) and not self.has_company_for(need.company):
            return False
        if need.is_at_most_once and (self.calls_wait or self.intents.difference(dict(closing))):
            return False
        if need.overlaps:
            has_room = self.overlapping < self._async_slots and self._input_bytes < _MOST_INPUT_BYTES
            return has_room and self._alone is None
        return self.may_block and (not self.plain or (need.may_share and self._unshared is None))

    def add(self, claim: Claim, need: Need, *, is_alone: bool) -> None:
        """With `is_alone`, its loss will be laid to it, so nothing may start beside it."""
        if need.overlaps:
            self.overlapping += 1
            self._input_bytes += claim.size
        else:
            self.plain += 1
            self._unshared = None if need.may_share else claim
        if is_alone:
            self._alone = claim
        if need.is_at_most_once:
            self.intents.add(claim)
        if need.company:
            self._by_company.setdefault(need.company, set()).add(claim)

    def remove(self, claim: Claim) -> None:
        """Its step has ended, or will not be started."""
        if claim.overlaps:
            self.overlapping -= 1
            self._input_bytes -= claim.size
        else:
            self.plain -= 1
        if claim is self._unshared:
            self._unshared = None
        if claim is self._alone:
            self._alone = None
        if self._by_company:
            for suspects in self._by_company.values():
                suspects.discard(claim)
            self._by_company = {most: suspects for most, suspects in self._by_company.items() if suspects}

    def withdraw(self, unwritten: Sequence[Claim]) -> None:
        """Forgets the claims of a write that failed."""
        for claim in unwritten:
            self.remove(claim)
            self.intents.discard(claim)
