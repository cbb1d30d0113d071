"""What a running attempt asks of the ledger, and waits for. The slot's next write answers them all."""

from collections.abc import Callable
from typing import Any

from chordal.rules.attempts import calls
from chordal.rules.attempts.claims import Asked, Catalog, Claim
from chordal.rules.effects import senders
from chordal.rules.transaction import Transaction
from chordal_shared.errors import StepError

AskedInWrite = dict[tuple[Claim, str], Asked]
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
        self.refusal = f"call {request.name!r} was not made"

    def apply(self, tx: Transaction, slot: str, catalog: Catalog, asked: AskedInWrite) -> None:
        caller, name = self.chain[-1], self.request.name
        before = asked.get((caller, name)) or (caller.asked or {}).get(name, Asked())
        self.answer, now = calls.open_call(
            tx, self.chain, self.request, before, slot, catalog, self.is_out_of_turn
        )
        if now is not None:
            asked[caller, name] = now
