"""The `@workflow` decorator and what it makes."""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from os import PathLike
from pathlib import Path
from types import NoneType
from typing import Any, ClassVar, ParamSpec, TypeVar, Unpack, overload
from weakref import WeakValueDictionary

from chordal.authoring.builder import Workflow
from chordal.authoring.mistakes import Draft
from chordal.authoring.options import checked
from chordal.authoring.parts import Defaults
from chordal.authoring.typed import ports
from chordal.authoring.typed.assignability import fits
from chordal.authoring.typed.calls import Tracer
from chordal.authoring.typed.compiled import Compiled
from chordal.authoring.typed.refusals import BAD_CONTROL, BAD_WIRING, NO_VALUE_YET, BadWorkflow, located
from chordal.authoring.typed.source_checks import SourceChecks
from chordal.authoring.typed.stand_ins import IN_A_STEP, StandIn, holds_stand_in, term_of
from chordal.authoring.typed.terms import Term
from chordal.authoring.typed.tracing import as_id
from chordal.language.codes import TITLES
from chordal.language.findings import InvalidDocument
from chordal_shared.errors import Refused
from chordal_shared.files.reference import refs_in
from chordal_shared.steps import hints
from chordal_shared.steps.annotations import globals_of, unwrapped
from chordal_shared.steps.celery_tasks import as_task
from chordal_shared.steps.composition import Callee, composing
from chordal_shared.steps.definition import step
from chordal_shared.steps.interface import Codec
from chordal_shared.steps.signature import Mismatch
from chordal_shared.values import BadValue

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")
_compiling = threading.RLock()
_callers: ContextVar[tuple["Flow[..., Any]", ...]] = ContextVar("callers", default=())


class Flow(Callee[P, R]):
    """A workflow written as a Python function. Its body runs once, when its document is first needed.

    Calling it inside another workflow makes a subworkflow. Calling it anywhere else runs it as plain Python.
    """

    defined: ClassVar["WeakValueDictionary[str, Flow[..., Any]]"] = WeakValueDictionary()
    """The latest of each id, by which a run that was looked up by its own id gets its types."""

    def __init__(self, function: Callable[..., Any], id: str | None, defaults: Defaults) -> None:
        super().__init__(function, {})
        self.id = id or as_id(self.__name__)
        self._defaults = checked(defaults, Defaults, f"workflow '{self.id}'")
        self._compiled: Compiled | None = None

    def __repr__(self) -> str:
        return f"<workflow {self.id!r}>"

    def compile(self) -> Compiled:
        """Runs the body with stand-ins, unless it has run. Raises `Refused`, with the line, for a mistake."""
        if self._compiled is None:
            with _compiling:
                self._compiled = self._compiled or self._compile()
        return self._compiled

    def draft(self) -> Draft:
        return self.compile().draft

    def to_bytes(self) -> bytes:
        """The HarnessXML document. Raises `Refused` unless it is valid."""
        (draft := self.draft()).validate()
        return draft.source

    def save(self, path: str | PathLike[str]) -> list[Path]:
        """Writes the document, and beside it that of each workflow that it calls. Returns their paths."""
        (draft := self.draft()).validate()
        return draft.save(path)

    def _compile(self) -> Compiled:
        if self in (callers := _callers.get()):
            circle = " -> ".join(each.id for each in callers[callers.index(self) :]) + f" -> {self.id}"
            raise Refused(f"a workflow cannot call itself ({circle}); write repeat, or map", code=BAD_CONTROL)
        body = self._code()
        checks, token = SourceChecks(body), _callers.set((*callers, self))
        try:
            return self._trace(Tracer(Workflow(self.id, **self._defaults), checks))
        except (BadWorkflow, InvalidDocument):
            raise
        except Refused as error:
            raise located(
                error,
                error.message,
                error.code if error.code in TITLES else BAD_WIRING,
                body,
                checks.last_line,
            ) from None
        except (BadValue, Mismatch) as error:
            raise located(error, str(error), BAD_WIRING, body, checks.last_line) from None
        except (TypeError, ValueError) as error:
            if StandIn.__name__ not in str(error):
                raise
            advice = f"{IN_A_STEP} ({' '.join(str(error).split())[:200]})"
            if type(error).__module__.startswith("pydantic"):
                advice = (
                    "a pydantic model checks its fields at once, so build it in a step, or use a dataclass"
                )
            problem = f"this needs a value, and a stand-in has none until the workflow runs; {advice}"
            raise located(error, problem, NO_VALUE_YET, body, checks.last_line) from None
        finally:
            _callers.reset(token)

    def _code(self) -> Any:
        return unwrapped(self.function).__code__

    def _trace(self, tracer: Tracer) -> Compiled:
        sink, parameters = tracer.new_id("outputs"), self._add_source(tracer)
        with composing(tracer):
            try:
                value = self._run_body(parameters)
            except Exception as error:
                tracer.checks.check_raised(error)
                raise
            returns, term = self._returned(tracer, value)
        for unused in tracer.unused:
            raise unused.without_with()
        tracer.checks.check(globals_of(self.function), parameters)
        tracer.top.settle()
        tracer.top.is_open = False
        is_same_port = term.output is not None and term.output.type == returns.port_type
        port = ports.input_port(term, returns, by_edge=is_same_port)
        found = (tracer.callees, tracer.children, tracer.loops, tracer.answers, tracer.files)
        return Compiled(tracer.nodes, sink, port, self.interface, returns, tracer.top.has_ordered, *found)

    def _run_body(self, parameters: Mapping[str, StandIn]) -> Any:
        return self.function(**parameters)

    def _add_source(self, tracer: Tracer) -> dict[str, StandIn]:
        interface = self.interface
        interface.check_parameters()
        for name, parameter in interface.parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise Mismatch(f"a workflow's inputs have names, so {self.__name__} cannot take {parameter}")
            if not name.isascii():
                raise Mismatch(f"an input's name must be ASCII, and {name!r} is not")
        given = {
            name: ports.given_port(interface.codec(name), parameter.default, f"the default of {name!r}")
            for name, parameter in interface.parameters.items()
        }
        for name, default in interface.defaults.items():
            codec = interface.codec(name)
            if default is not None and any(refs_in(data := codec.dump(default, name))):
                tracer.files[name] = data, codec
        if not given:
            return {}
        source = tracer.nodes.source(tracer.new_id("inputs"), outputs=given).id
        tracer.top.members.add(source)
        return {
            name: tracer.stand_in(ports.given_term(source, name, port, interface.codec(name).hint))
            for name, port in given.items()
        }

    def _returned(self, tracer: Tracer, value: Any) -> tuple[Codec, Term]:
        """The result's type and its term. An annotation that says too little gives way to the value's."""
        declared, place = self.interface.returns, f"the result of {self.__name__}"
        is_vague = hints.bare(declared.hint) is Any or (value is not None and not self._is_annotated)
        if is_vague or holds_stand_in(value):
            found = term_of(value, tracer.visible).hint
            if is_vague or (fits(found, declared.hint, exactly=False) and not fits(found, declared.hint)):
                declared = Codec(found)
        if declared.hint is NoneType and value is not None:
            raise Mismatch(f"{self.__name__} is annotated to return None, and returns a value")
        declared.check(place)
        return declared, tracer.fitted(value, declared, place)

    @property
    def _is_annotated(self) -> bool:
        return self.interface.whole.return_annotation is not hints.NO_DEFAULT


class _OneStep(Flow[..., Any]):
    """The workflow that makes one call of a step, with the run's inputs as its arguments."""

    def __init__(self, callee: Callee[..., Any]) -> None:
        super().__init__(callee.function, as_id(callee.__name__), {})
        self._callee, self.interface = callee, callee.interface

    def _code(self) -> Any:
        return self._run_body.__code__

    def _run_body(self, parameters: Mapping[str, StandIn]) -> Any:
        return self._callee(**parameters)

    @property
    def _is_annotated(self) -> bool:
        return False


def flow_of(given: object) -> Flow[..., Any] | None:
    """The workflow to submit for a workflow, a step or a Celery task. None for anything else."""
    if isinstance(given, Flow):
        return given
    callee = given if (task := as_task(given)) is None else _step_of(task)
    if not isinstance(callee, Callee):
        return None
    flow: Flow[..., Any] = vars(callee).get("_flow") or vars(callee).setdefault("_flow", _OneStep(callee))
    return flow


_step_of = functools.cache(step)


@overload
def workflow(function: Callable[P, T], /) -> Flow[P, T]: ...
@overload
def workflow(
    id: str | None = None, **defaults: Unpack[Defaults]
) -> Callable[[Callable[P, T]], Flow[P, T]]: ...
def workflow(id: Any = None, **defaults: Any) -> Any:
    """Make a function a workflow, whose id is its name unless it is given one.

    `defaults`, such as `queue`, are for all of its steps.
    """
    given, id = (id, None) if callable(id) else (None, id)

    def define(function: Callable[..., Any]) -> Flow[..., Any]:
        code = getattr(unwrapped(function), "__code__", None)
        if code is None or isinstance(function, Callee):
            raise Refused(f"@workflow takes a plain function, not {function!r:.80}")
        flow = Flow[..., Any](function, id, defaults)  # type: ignore[arg-type]
        if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
            problem = (
                "a workflow is a plain `def` that returns its result; it calls async steps with no await"
            )
            raise BadWorkflow(code.co_filename, code.co_firstlineno, problem, BAD_CONTROL)
        if flow.interface.context:
            problem = "a workflow has no context, since its body runs only once; a step can take one"
            raise BadWorkflow(code.co_filename, code.co_firstlineno, problem, BAD_WIRING)
        Flow.defined[flow.id] = flow
        return flow

    return define if given is None else define(given)
