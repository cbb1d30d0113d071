"""What a running attempt asks of the ledger, and waits for. The slot's next write answers them all."""

from collections.abc import Callable
from typing import Any

from chordal.rules.attempts import calls
from chordal.rules.attempts.call_numbers import Choice, choose_number
from chordal.rules.attempts.claims import Asked, AskedUnder, Catalog, Claim
from chordal.rules.effects import senders
from chordal.rules.transaction import Transaction
from chordal_shared.errors import StepError
from chordal_shared.steps.calls import numbered

AskedInWrite = dict[tuple[Claim, AskedUnder], Asked]
"""How far each caller has got with each name, counting the calls that a write is about to record."""


class Question:
    """It is done once `is_answered`. An exception as its `answer` is for the attempt to raise."""

    refusal = ""
    """How the error begins if the attempt may not go on. With none, the question is never refused."""

    def __init__(self) -> None:
        self.answer: Any = None
        self.is_answered = False
        self.then: Callable[[], object] | None = None
        """What a driver calls once it has been answered."""

    def apply(self, tx: Transaction, slot: str, catalog: Catalog, asked: AskedInWrite) -> None:
        """Sets the answer that holds if the transaction commits."""

    def refuse(self, reason: str, code: str = "CH-4112") -> None:
        if self.refusal:
            self.answer = StepError(f"{self.refusal}: {reason}", code=code)


class CallEnded(Question):
    """Waits until a call's report has been written, as its caller must before it goes on."""


class AboutToCommit(Question):
    """Records that the attempt's effect may come next."""

    refusal = "it stopped short of its effect"

    def __init__(self, claim: Claim) -> None:
        super().__init__()
        self._invocation = claim.invocation

    def apply(self, tx: Transaction, slot: str, catalog: Catalog, asked: AskedInWrite) -> None:
        self.answer = None
        if not senders.about_to_commit(tx, self._invocation.operation, self._invocation.fence, slot):
            self.refuse("this attempt has been given up")


class OpenCall(Question):
    """Claims a `ctx.call`, or finds its recorded outputs. `chain` leads from the step to the caller."""

    def __init__(
        self, chain: list[Claim], request: calls.Request, is_withdrawn: Callable[[], bool] = lambda: False
    ) -> None:
        super().__init__()
        self.chain, self.request, self.is_withdrawn = chain, request, is_withdrawn
        self.is_out_of_turn = False
        self.may_come_back = False
        """Whether it would rather be answered with None, and ask again, than take another call's number."""
        self.refusal = f"call {request.name!r} was not made"

    def apply(self, tx: Transaction, slot: str, catalog: Catalog, asked: AskedInWrite) -> None:
        request, self.answer = self.request, None
        if not request.series:
            self._open(tx, request, slot, catalog, asked)
            return
        caller, series, own = self.chain[-1], (request.series, ""), (request.series, request.name)
        used, earlier = self._so_far(series, asked), self._so_far(own, asked).last
        choice = Choice(earlier) if earlier else choose_number(tx, caller, request, used, catalog)
        if choice.displaces and self.may_come_back:
            return
        self._open(tx, request._replace(name=numbered(request.series, choice.number)), slot, catalog, asked)
        if not earlier and (choice.is_repeat or not isinstance(self.answer, Exception)):
            asked[caller, series] = asked[caller, own] = used.then(choice.number)

    def _open(
        self, tx: Transaction, request: calls.Request, slot: str, catalog: Catalog, asked: AskedInWrite
    ) -> None:
        before = self._so_far(request.name, asked)
        self.answer, now = calls.open_call(
            tx, self.chain, request, before, slot, catalog, self.is_out_of_turn
        )
        if now is not None:
            asked[self.chain[-1], request.name] = now

    def _so_far(self, under: AskedUnder, asked: AskedInWrite) -> Asked:
        caller = self.chain[-1]
        return asked.get((caller, under)) or (caller.asked or {}).get(under, Asked())
