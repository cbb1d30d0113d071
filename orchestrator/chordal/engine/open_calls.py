"""The calls that a slot's attempts have asked for with `ctx.call`, and which of them must wait their turn.

Calls overlap freely, with two exceptions. An at-most-once call waits until the process has no other such
intent open, apart from those of the attempts that it is made under. And a call with an effect waits for an
open call of the same name, whose result is then its own. A step that blocks the event loop for its call, by
not awaiting it, cannot be kept waiting for anything on that loop. Its call is passed on out of turn: the
rules refuse it, and have the step run again with the intent reserved for it. One with an intent of its own
cannot run again, so it waits for whatever can end without the loop, and otherwise its call goes ahead.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from chordal.engine.capacity import is_at_most_once
from chordal.engine.holdings import Holdings
from chordal.engine.questions import OpenCall, Question
from chordal.engine.running import RunningAttempt
from chordal.rules.attempts.calls import Request, has_intent
from chordal.rules.attempts.claims import Claim
from chordal_shared.model.attempt import Contract, Invocation, Report
from chordal_shared.model.operation_id import call_id, stable_id


class _Call(NamedTuple):
    caller: RunningAttempt
    contract: Contract
    name: tuple[Claim, str]


class OpenCalls:
    """It passes attempts' questions on to their assignments. Each that is answered is put in `answered`."""

    def __init__(self, holdings: Holdings, clock: Callable[[], float]) -> None:
        self.answered: list[Question] = []
        self.blocks_loop: Invocation | None = None
        """Set it, at any time, to the attempt that is blocking the event loop."""
        self.is_loop_waited_for = False
        """Set it, at any time, to whether a step that is not on that loop is waiting for it."""
        self._holdings, self._capacity, self._clock = holdings, holdings.capacity, clock
        self._waiting: dict[OpenCall, _Call] = {}
        self._asking: dict[Question, _Call] = {}
        self._names: set[tuple[Claim, str]] = set()
        """Those of the calls with an effect that are open, or about to be."""
        self._name_of: dict[RunningAttempt, tuple[Claim, str]] = {}

    def ask(self, attempt: RunningAttempt, question: Question) -> None:
        if attempt.ended:
            self._refuse(question, "its step has already ended")
        elif isinstance(question, OpenCall):
            request = question.request
            call = _Call(attempt, self._contract_of(attempt, request), (attempt.claim, request.name))
            if not self._start(question, call):
                self._waiting[question] = call
        else:
            self._pass_on(attempt, question)

    def end(self, call: RunningAttempt, report: Report, question: Question) -> None:
        """Has the call's report written, and then the question answered. A probe's calls leave no record."""
        is_recorded = not call.ended and not call.step.claim.invocation.probing
        self.forget(call)
        if is_recorded:
            call.assignment.reports.append((call.claim, report))
            self._pass_on(call, question)
        else:
            self._refuse(question, "")

    def forget(self, call: RunningAttempt) -> None:
        """Ends it, with any call under it that an error kept from being reported."""
        if call.ended or call.caller is None:
            return
        self.forget_calls_of(call)
        call.ended = True
        del call.assignment.claims[call.claim]
        call.caller.open_calls = tuple(other for other in call.caller.open_calls if other is not call)
        if name := self._name_of.pop(call, None):
            self._names.discard(name)

    def forget_calls_of(self, caller: RunningAttempt) -> None:
        for call in caller.open_calls:
            self.forget(call)
            self._capacity.intents.discard(call.claim)

    def take_answers(self) -> None:
        """Takes in the answers of the last write. A call that is to be made gets an attempt as its answer."""
        answered, self._holdings.answered = self._holdings.answered, []
        for assignment, question in answered:
            if call := self._asking.pop(question, None):
                self._capacity.intents.discard(question)
                if isinstance(claim := question.answer, Claim):
                    question.answer = RunningAttempt(claim, assignment, self._clock(), caller=call.caller)
                    self._open(question.answer, call)
                elif call.contract.guarded:
                    self._names.discard(call.name)
            question.is_answered = True
            self.answered.append(question)

    def start_waiting(self) -> None:
        """Passes on the waiting calls whose turn has come, and refuses those that are no longer wanted."""
        self._capacity.calls_wait, now = False, self._clock()
        for question, call in list(self._waiting.items()):
            step = call.caller.step
            if call.caller.ended or now > step.deadline or question.is_withdrawn():
                self._refuse(question, "it was given up before its turn came")
            elif not self._start(question, call):
                continue
            del self._waiting[question]

    def refuse_waiting(self, reason: str) -> None:
        while self._waiting:
            self._refuse(self._waiting.popitem()[0], reason)

    @property
    def any_wait(self) -> bool:
        return bool(self._waiting)

    def _contract_of(self, caller: RunningAttempt, request: Request) -> Contract:
        with suppress(Exception):  # Opening the call meets the same error, and refuses it.
            ref = caller.assignment.run.program.locate(call_id(stable_id(caller.claim.ref.id), request.name))
            if terms := self._holdings.catalog.terms(
                replace(ref.node, impl=request.impl, config=request.config)
            ):
                return terms.contract
        return Contract()

    def _start(self, question: OpenCall, call: _Call) -> bool:
        capacity = self._capacity
        if call.contract.guarded:
            may_wait = all(claim.invocation is not self.blocks_loop for claim in question.chain)
            if may_wait and call.name in self._names:
                return False
            if is_at_most_once(call.contract):
                if others := capacity.intents.difference(question.chain):
                    if may_wait or (has_intent(question.chain) and not self._need_loop(others)):
                        capacity.calls_wait = True
                        return False
                    question.is_out_of_turn = True
                capacity.intents.add(question)
            self._names.add(call.name)
        self._asking[question] = call
        self._pass_on(call.caller, question)
        return True

    def _need_loop(self, intents: set[object]) -> bool:
        """Whether any of them may stay open for as long as the event loop is blocked."""
        intents = intents.difference(claim for each in self._holdings.due for claim, _ in each.reports)
        steps: dict[object, Claim] = {call.claim: call.step.claim for call in self._name_of}
        steps.update((question, call.caller.step.claim) for question, call in self._asking.items())
        owners = (steps.get(intent, intent) for intent in intents)
        return any(self.is_loop_waited_for or not isinstance(it, Claim) or it.overlaps for it in owners)

    def _open(self, attempt: RunningAttempt, call: _Call) -> None:
        call.caller.open_calls += (attempt,)
        if call.contract.guarded:
            self._name_of[attempt] = call.name
        if is_at_most_once(call.contract):
            self._capacity.intents.add(attempt.claim)

    def _pass_on(self, attempt: RunningAttempt, question: Question) -> None:
        assignment = attempt.assignment
        assignment.questions.append(question)
        assignment.is_urgent = True
        self._holdings.due[assignment] = None

    def _refuse(self, question: Question, reason: str) -> None:
        question.refuse(reason)
        question.is_answered = True
        self.answered.append(question)
