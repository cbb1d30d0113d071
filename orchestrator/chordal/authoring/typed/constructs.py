"""What a workflow's body can say besides calls: branches, waits, questions, and functions of stand-ins.

Each also has its meaning in plain Python, for a workflow that is called directly, unless it needs a run.
"""

import sys
import time
from collections.abc import Sequence, Sized
from contextlib import ExitStack
from contextvars import ContextVar
from types import NoneType, TracebackType
from typing import Any, NoReturn, TypeVar, overload

from chordal.authoring.operators import Expr
from chordal.authoring.parts import Escalation
from chordal.authoring.typed import ports, terms
from chordal.authoring.typed.calls import Tracer
from chordal.authoring.typed.ordering import Block, Branching
from chordal.authoring.typed.refusals import BAD_CONTROL, BAD_WIRING, BadWorkflow
from chordal.authoring.typed.stand_ins import StandIn, holds_stand_in, term_of
from chordal.authoring.typed.terms import Term
from chordal_shared.durations import Duration, usable_seconds
from chordal_shared.errors import Refused
from chordal_shared.model.plan import DECIDED_BY
from chordal_shared.steps import hints
from chordal_shared.steps.composition import COMPOSER, NotRun, composing, is_true
from chordal_shared.steps.interface import Codec

T = TypeVar("T")
U = TypeVar("U")
_VALUE = "value"
_was_taken: ContextVar[bool | None] = ContextVar("was_taken", default=None)
"""In plain Python: whether the `when` that has just ended ran its block."""


class _Skipping:
    """The composer inside a block that plain Python is to pass over."""

    def call(self, *_: Any) -> Any:
        return NotRun()

    map = repeat = call


def _tracer() -> Tracer | None:
    composer = COMPOSER.get()
    return composer if isinstance(composer, Tracer) else None


def _is_skipping() -> bool:
    return isinstance(COMPOSER.get(), _Skipping)


class _Construct:
    """A block of a workflow's body. It is refused if it is made and never entered."""

    def __init__(self) -> None:
        self._frame, self._tracer, self._exits = sys._getframe(1), _tracer(), ExitStack()
        while self._frame.f_back and self._frame.f_code.co_filename == __file__:
            self._frame = self._frame.f_back
        self._line = self._frame.f_lineno
        if self._tracer:
            self._tracer.unused.append(self)

    def __enter__(self) -> None:
        if self._tracer is None:
            self._enter_directly()
            return
        if self not in self._tracer.unused:
            raise Refused(f"each `with` needs a {type(self).__name__}(...) of its own", code=BAD_CONTROL)
        self._tracer.unused.remove(self)
        self._tracer.checks.note_use()
        self._line = self._frame.f_lineno
        self._enter(self._tracer)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> Any:
        # A block that is passed over may trip on the very values that its condition keeps out.
        is_excused = _is_skipping() and isinstance(error, Exception) and not isinstance(error, Refused)
        self._exits.close()
        return is_excused

    def __bool__(self) -> NoReturn:
        raise self.without_with()

    def without_with(self) -> BadWorkflow:
        problem = f"this does nothing by itself; write `with {type(self).__name__}(...):`"
        return BadWorkflow(self._frame.f_code.co_filename, self._line, problem, BAD_CONTROL)

    def _enter(self, tracer: Tracer) -> None:
        raise NotImplementedError

    def _enter_directly(self) -> None:
        pass

    def _open(self, tracer: Tracer, branching: Branching, condition: Expr) -> None:
        outer, inner = tracer.block, tracer.block.branch(branching, condition)
        outer.branching, tracer.block = None, inner
        tracer.blocks.add(inner)

        def close() -> None:
            inner.is_open, outer.branching, tracer.block = False, branching, outer
            tracer.checks.note_branch(self._frame, self._line)

        self._exits.callback(close)


class parallel(_Construct):
    """`with parallel():` lets the calls inside run side by side, though they have effects."""

    def _enter(self, tracer: Tracer) -> None:
        self._exits.enter_context(tracer.block.parallel())


class when(_Construct):
    """`with when(condition):` runs the calls inside only if the condition holds."""

    def __init__(self, condition: object) -> None:
        super().__init__()
        self._condition = condition

    def _enter(self, tracer: Tracer) -> None:
        given = self._condition if isinstance(self._condition, StandIn) else is_true(self._condition)
        condition, reads = tracer.expression(terms.truth(term_of(given, tracer.visible)))
        tracer.block.settle()
        gate = tracer.nodes.barrier(tracer.new_id("when")).id
        self._open(tracer, Branching(gate, reads, condition), condition)

    def _enter_directly(self) -> None:
        is_taken = not _is_skipping() and is_true(self._condition)
        self._exits.callback(_was_taken.set, is_taken)
        if not is_taken:
            self._exits.enter_context(composing(_Skipping()))


class otherwise(_Construct):
    """`with otherwise():` runs the calls inside only if the `when` block just before it did not run."""

    _MISPLACED = "`with otherwise():` must come straight after a `with when(...):` block"

    def _enter(self, tracer: Tracer) -> None:
        branching = tracer.block.branching
        if branching is None or len(branching.blocks) > 1:
            raise Refused(self._MISPLACED, code=BAD_CONTROL)
        self._open(tracer, branching, ~branching.condition)

    def _enter_directly(self) -> None:
        if _was_taken.get() is None:
            raise Refused(self._MISPLACED, code=BAD_CONTROL)
        self._exits.callback(_was_taken.set, None)
        if _was_taken.get():
            self._exits.enter_context(composing(_Skipping()))


@overload
def either(first: T | None, second: T, /) -> T: ...
@overload
def either(first: T | None, second: T | None, /, *others: T) -> T: ...
def either(*values: Any) -> Any:
    """The first value that is not None. One from a `when` block that did not run counts as None."""
    tracer = _tracer()
    if tracer is None or not holds_stand_in(values):
        given = (value for value in values if value is not None and not isinstance(value, NotRun))
        return NotRun() if _is_skipping() else next(given, None)
    parts = [_from_a_branch(tracer, value) or term_of(value, tracer.visible) for value in values]
    is_certain = [not hints.admits_none(part.hint) for part in parts]
    from_branches = sum(part.block is not None and not part.block.is_open for part in parts)
    hint = hints.union(hints.without_none(part.hint) for part in parts if part.hint is not NoneType)
    # With two branches or more, their author is taken at their word that one of them runs.
    may_be_none = not is_certain[-1] or sum(is_certain) == from_branches == 1
    return tracer.stand_in(terms.first_given(parts, hints.union([hint, NoneType]) if may_be_none else hint))


def _from_a_branch(tracer: Tracer, value: Any) -> Term | None:
    """For a step's result in a block that has ended: a term that is null if the block did not run."""
    block: Block | None = value._term.block if isinstance(value, StandIn) else None
    if block is None or block.is_open or block not in tracer.blocks:
        return None
    term: Term = value._term
    if all(each.members.isdisjoint(term.reads) for each in tracer.blocks if not each.is_open):
        advice = "work it out before the block, and write choose(condition, a, b)"
        raise Refused(
            f"either(...) merges the results of calls in `when` blocks; for this value, {advice}",
            code=BAD_CONTROL,
        )
    return term if term.exact is not None and not term.size else tracer.computed(term, block)


def choose(condition: object, then: T, otherwise: U) -> T | U:
    """`then if condition else otherwise`, which Python does not let a stand-in answer."""
    if isinstance(condition, NotRun):
        return condition  # type: ignore[return-value]
    if (tracer := _tracer()) is None or not isinstance(condition, StandIn):
        return then if is_true(condition) else otherwise
    chosen: Any = tracer.apply(
        lambda test, a, b: terms.chosen(terms.truth(test), a, b), condition, then, otherwise
    )
    return chosen  # type: ignore[no-any-return]


def length(value: Sized) -> int:
    """`len(value)`, which Python does not let a stand-in answer."""
    if (tracer := _tracer()) and isinstance(value, StandIn):
        return tracer.apply(terms.length, value)  # type: ignore[return-value]
    return NotRun() if _is_skipping() else len(value)  # type: ignore[return-value]


def contains(whole: Any, part: object) -> bool:
    """`part in whole`, which Python does not let a stand-in answer."""
    if (tracer := _tracer()) and holds_stand_in((whole, part)):
        return tracer.apply(terms.contains, whole, part)  # type: ignore[return-value]
    return NotRun() if _is_skipping() else part in whole  # type: ignore[return-value]


def sleep(duration: Duration) -> None:
    """Waits for so many seconds, or for a `timedelta`. In a run it holds no worker."""
    if isinstance(duration, StandIn | bool) or (seconds := usable_seconds(duration)) is None:
        raise Refused(
            f"sleep takes a fixed number of seconds or a timedelta, not {duration!r:.80}", code=BAD_WIRING
        )
    if tracer := _tracer():
        tracer.checks.note_use()
        tracer.block.add(tracer.nodes.wait(tracer.new_id("sleep"), seconds).id, (), is_ordered=True)
    elif not _is_skipping():
        time.sleep(seconds)


@overload
def wait_for(event: str, *, timeout: Duration | None = None) -> None: ...
@overload
def wait_for(event: str, kind: type[T], *, timeout: Duration | None = None) -> T: ...
def wait_for(event: str, kind: Any = None, *, timeout: Duration | None = None) -> Any:
    """Waits for a signal of the event, and gives what it brings. It fails if `timeout` passes first.

    The signal's outputs are the fields of `kind` if that is a model, and otherwise it has one, `value`.
    """
    if (tracer := _run_needed("wait_for")) is None:
        return NotRun()
    id = tracer.new_id("wait_for")
    outputs, answer = _answer(tracer, id, kind)
    tracer.nodes.wait(id, event=event, outputs=outputs, **_given(timeout=timeout))
    tracer.block.add(id, (), is_ordered=True)
    return answer


def ask(
    question: str,
    kind: type[T],
    shown: object = None,
    *,
    deadline: Duration | None = None,
    id: str | None = None,
) -> T:
    """Waits for a person to give a value of this type, as for `wait_for`. They can see `shown`."""
    if (tracer := _run_needed("ask")) is None:
        return NotRun()  # type: ignore[return-value]
    inputs, reads = tracer.inputs(_given(question=question, shown=shown))
    id = tracer.new_id(id or "ask", exactly=id is not None)
    outputs, answer = _answer(tracer, id, kind)
    tracer.nodes.human(id, inputs=inputs, outputs=outputs, **_given(timeout=deadline))
    tracer.block.add(id, reads, is_ordered=True)
    return answer  # type: ignore[no-any-return]


def approval(
    question: str,
    shown: object = None,
    approvers: str | Sequence[str] | None = None,
    *,
    allow_submitter: bool = False,
    deadline: Duration | None = None,
    escalations: Escalation | Sequence[Escalation] = (),
    id: str | None = None,
) -> str:
    """Waits for a person to approve, and gives their name. A refusal stops the run, as does the deadline.

    `shown` is there for them to see. If `approvers` are named, nobody else may answer.
    """
    if (tracer := _run_needed("approval")) is None:
        return NotRun()  # type: ignore[return-value]
    inputs, reads = tracer.inputs(_given(question=question, shown=shown))
    allowed: Any = approvers
    if holds_stand_in(approvers):
        allowed, read = tracer.expression(term_of(approvers, tracer.visible))
        reads += read
    id = tracer.new_id(id or "approval", exactly=id is not None)
    node = tracer.nodes.approval(
        id,
        approvers=allowed,
        deadline=deadline,
        escalations=escalations,
        allow_submitter=allow_submitter,
        inputs=inputs,
    )
    tracer.block.add(id, reads, is_ordered=True)
    return tracer.stand_in(Term(str, node[DECIDED_BY], reads=(id,)))  # type: ignore[return-value]


def _run_needed(name: str) -> Tracer | None:
    """The tracer, or None in a block that plain Python passes over. Nobody can answer a direct call."""
    if tracer := _tracer():
        tracer.checks.note_use()
    elif not _is_skipping():
        advice = "submit the workflow, or try it with chordal.testing.simulate"
        raise Refused(
            f"{name}(...) waits for an answer, which only a run can get; {advice}", code=BAD_CONTROL
        )
    return tracer


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _answer(tracer: Tracer, node: str, kind: Any) -> tuple[dict[str, Any], Any]:
    """The outputs that bring a value of this type, and the stand-in for it."""
    if kind is None:
        return {}, None
    Codec(kind).check("the answer")
    fields = None if terms.places_of(kind) or hints.class_of(kind) in hints.KINDS else hints.fields_of(kind)
    by_key = {str(each.path[0]): each for each in (fields or {_VALUE: hints.Field(kind, (_VALUE,))}).values()}
    tracer.answers[node] = codecs = {key: Codec(field.hint) for key, field in by_key.items()}
    outputs = {
        key: ports.given_port(codecs[key], by_key[key].default, f"the default of {key!r}") for key in by_key
    }
    parts = {key: ports.given_term(node, key, outputs[key], by_key[key].hint) for key in by_key}
    return outputs, tracer.stand_in(terms.keyed(kind, parts) if fields else parts[_VALUE])
