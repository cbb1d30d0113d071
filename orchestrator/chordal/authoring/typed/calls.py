"""Adds the nodes for a call of a step or a workflow, with its handler and compensator, or for a loop."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, Protocol, cast

from chordal.authoring.builder import Workflow
from chordal.authoring.operators import Expr, Output
from chordal.authoring.parts import NOTHING, Limit, Port, Resource, Retry
from chordal.authoring.typed import ports, terms
from chordal.authoring.typed.assignability import problem_with
from chordal.authoring.typed.compiled import Compiled
from chordal.authoring.typed.refusals import BAD_CONTROL, BAD_WIRING
from chordal.authoring.typed.source_checks import SourceChecks
from chordal.authoring.typed.stand_ins import StandIn, term_of
from chordal.authoring.typed.terms import Term
from chordal.authoring.typed.tracing import Graph
from chordal_shared.errors import Failure, Refused
from chordal_shared.model.plan import RESULTS
from chordal_shared.steps import hints
from chordal_shared.steps.builtin import BUILTIN_PREFIX
from chordal_shared.steps.builtin_calls import BuiltinCall
from chordal_shared.steps.composition import Callee, Loop, follower_arguments
from chordal_shared.steps.definition import Step
from chordal_shared.steps.interface import Codec
from chordal_shared.steps.items import Item
from chordal_shared.steps.retries import LASTING_ERRORS
from chordal_shared.steps.signature import Mismatch
from chordal_shared.values import FAILURE_TYPE, PREVIOUS, RETURN

AnyCallee = Callee[..., Any]
_MOST_ITEMS, _MOST_AT_ONCE = 100_000_000, 10_000
_FOLLOWERS = ("on_error", "undo")
_OF_ANY_NODE = {"id", "retry", "timeout", "security", "description", *_FOLLOWERS}


class Compiles(Protocol):
    def compile(self) -> Compiled: ...


@dataclass(slots=True)
class _Call:
    """A call's node, which has been added with its data edges and no others."""

    id: str
    result: Term
    is_ordered: bool
    reads: list[str] = field(default_factory=list)
    fed_by: list[str] = field(default_factory=list)
    handler: "_Call | None" = None


class Tracer(Graph):
    """The composer that is current while a workflow's body runs."""

    def __init__(self, nodes: Workflow, checks: SourceChecks) -> None:
        super().__init__(nodes, checks)
        self.callees: dict[str, AnyCallee] = {}
        self.children: dict[str, Compiled] = {}
        self.loops: dict[str, tuple[str, Codec]] = {}
        self.answers: dict[str, dict[str, Codec]] = {}
        self._steps: dict[str, AnyCallee] = {}
        self._resources: dict[str, Resource] = {}
        self._first_of_shape: dict[Any, tuple[str, bool]] = {}
        """A node that later calls can copy, and whether it is ordered."""

    def call(self, callee: AnyCallee, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.checks.note_use()
        try:
            call = self._add_call(callee, callee.interface.bind(args, kwargs), self._id_for(callee))
        except Mismatch as error:
            raise Refused(f"{callee.__name__} cannot be called so: {error}", code=BAD_WIRING) from None
        self.block.start(call.id, call.reads, is_ordered=call.is_ordered, fed_by=call.fed_by)
        last, result = (call.id, call.result) if call.handler is None else self._add_outcome(call)
        self.block.end([last], is_ordered=call.is_ordered)
        return None if result.hint is NoneType else self.stand_in(result)

    def map(self, callee: AnyCallee, items: Any, fixed: dict[str, Any], loop: Loop) -> Any:
        self.checks.note_use()
        collection = term_of(items := _as_list(callee, items), self.visible)
        hint = hints.without_none(collection.hint)
        if hint is not Any and any(
            hints.class_of(each) not in hints.SEQUENCES for each in hints.choices(hint)
        ):
            raise Refused(f"{callee.__name__}.map takes a list, not {hints.name_of(hint)}", code=BAD_WIRING)
        with suppress(Mismatch):
            wanted = callee.interface.codec(callee.interface.first_free(fixed)).hint
            if collection.constant is not NOTHING and hints.bare(wanted) is not Any:
                collection = self.fitted(items, Codec(cast(Any, list)[wanted]), f"{callee.__name__}'s items")
        element = hints.union(map(hints.element_of, hints.choices(hints.without_none(collection.hint))))
        over, reads = self.expression(collection)
        variable, index = self.unused_name("item"), self.unused_name("index")
        body = self._add_body(callee, Term(element, Expr(variable)), fixed)
        is_sequential = body.is_ordered and not (loop.ordered_by or self.block.is_parallel)
        returned = Codec(body.result.hint).port_type
        options: dict[str, Any] = {
            "key": _key(element, loop.key, variable, "key"),
            "ordered_by": _key(element, loop.ordered_by, variable, "ordered_by"),
            "max_concurrency": loop.concurrency
            if loop.concurrency is not None
            else None
            if is_sequential
            else _MOST_AT_ONCE,
            "max_failures": "100%" if loop.keeps_going and loop.max_failures is None else loop.max_failures,
            "var": None if variable == "item" else variable,
            "index_var": None if index == "index" else index,
            "outputs": {RESULTS: "array<Item>"} if loop.keeps_going else {RETURN: f"array<{returned}>"},
        }
        if loop.concurrency is not None and (type(loop.concurrency) is not int or loop.concurrency < 1):
            raise Refused(f"concurrency must be a whole number from 1 up, not {loop.concurrency!r}")
        id = self.new_id(f"{body.id}-each")
        node = self.nodes.for_each(id, over, body.id, max_iterations=_MOST_ITEMS, **options)
        self.loops[id] = body.id, Codec(element)
        self.block.add(id, [*reads, *body.reads], is_ordered=body.is_ordered)
        each = cast(Any, Item)[element, body.result.hint] if loop.keeps_going else body.result.hint
        return self.stand_in(
            Term(cast(Any, list)[each], node[RESULTS if loop.keeps_going else RETURN], reads=(id,))
        )

    def repeat(
        self,
        callee: AnyCallee,
        first: Any,
        fixed: dict[str, Any],
        times: int,
        until: Callable[[Any], Any] | None,
    ) -> Any:
        self.checks.note_use()
        returns = self._returns(callee)
        if returns.admits_none:
            message = f"{callee.__name__}.repeat passes each result on, so its type must never be None"
            raise Refused(message, code=BAD_WIRING)
        start, reads = self.expression(
            self.fitted(first, returns, f"the first value of {callee.__name__}.repeat")
        )
        body = self._add_body(callee, Term(returns.hint, Expr(f"{PREVIOUS}.{RETURN}").or_else(start)), fixed)
        id, latest = self.new_id(f"{body.id}-repeat"), Expr(f"{body.id}.{RETURN}")
        if until is None:
            self.nodes.repeat(id, times, body.id, var=PREVIOUS, index_var=self.unused_name("index"))
        else:
            test = terms.truth(term_of(until(self.stand_in(Term(returns.hint, latest))), self.visible))
            test_text = _loosely(test, f"`until` of {callee.__name__}.repeat")
            index = self.unused_name("index")
            self.nodes.repeat_until(
                id, test_text, body.id, max_iterations=times, var=PREVIOUS, index_var=index
            )
            reads += test.reads
        self.block.add(id, [*reads, *body.reads], is_ordered=body.is_ordered)
        return self.stand_in(Term(returns.hint, latest, reads=(id,)))

    def _id_for(self, callee: AnyCallee) -> str:
        own = callee.call_options.get("id")
        return self.new_id(own or callee.__name__, exactly=own is not None and callee is not callee.origin)

    def _add_body(self, callee: AnyCallee, item: Term, fixed: dict[str, Any]) -> _Call:
        if "on_error" in callee.call_options:
            advice = "write try_map, or loop over a workflow that makes the call"
            raise Refused(
                f"{callee.__name__} has on_error, which a loop cannot honour; {advice}", code=BAD_CONTROL
            )
        interface = callee.interface
        try:
            arguments = interface.bind((), {interface.first_free(fixed): self.stand_in(item), **fixed})
            return self._add_call(callee, arguments, self._id_for(callee), is_body=True)
        except Mismatch as error:
            raise Refused(f"{callee.__name__} cannot be looped over so: {error}", code=BAD_WIRING) from None

    def _add_call(
        self,
        callee: AnyCallee,
        arguments: dict[str, Any],
        id: str,
        *,
        is_body: bool = False,
        by_edge: bool = True,
    ) -> _Call:
        interface, options, returns = callee.interface, callee.call_options, self._returns(callee)
        result = Term(returns.hint, Output(id, RETURN, returns.port_type), reads=(id,))
        call, inputs = _Call(id, result, returns.hint is NoneType), {}
        files = {} if callee.origin.is_step else cast(Compiles, callee.origin).compile().files
        for name in [name for name in files if name not in arguments]:
            arguments = {**arguments, name: StandIn(self.file_input(*files[name]))}
        for name, value in arguments.items():
            wanted = files[name][1] if name in files else interface.codec(name)
            place = f"{callee.__name__}'s parameter {name!r}"
            if value is _THE_FAILURE:
                inputs[name] = _failure_port(wanted, place)
                continue
            term = self.fitted(value, wanted, place)
            may_be_absent = (
                callee.origin.is_step
                and interface.defaults.get(name) is None
                and name in interface.parameters
            )
            inputs[name] = port = ports.input_port(term, wanted, by_edge=by_edge, may_be_absent=may_be_absent)
            call.reads += term.reads
            call.fed_by += term.reads if isinstance(port.value, Output) else ()
        feeds = {name: port.value for name, port in inputs.items() if isinstance(port.value, Output)}
        shape = None if "limits" in options else (callee, is_body, *map(_shape, inputs.items()))
        if "id" not in options and (earlier := self._first_of_shape.get(shape)):
            self.nodes.add_alike(id, earlier[0], feeds)
            self.callees[id], call.is_ordered = callee.origin, earlier[1]
            if earlier[0] in self.children:
                self.children[id] = self.children[earlier[0]]
        else:
            own = self._node_options(callee, arguments) if options else {}
            self._add_node(
                callee.origin, call, {"inputs": inputs, "outputs": _outputs(returns, is_body), **own}
            )
            if shape:
                self._first_of_shape[shape] = id, call.is_ordered
        if options:
            self._add_followers(callee, {**interface.defaults, **arguments}, call)
        return call

    def _add_node(self, origin: AnyCallee, call: _Call, options: Any) -> None:
        self.callees[call.id] = origin
        if isinstance(origin, Step):
            if isinstance(origin, BuiltinCall):
                options["config"] = {**origin.config, **options.get("config", {})}
            elif origin.name.startswith(BUILTIN_PREFIX):
                advice = "call it from a step, as in http.request(ctx, ...), or use @command or list_files"
                raise Refused(f"a workflow cannot call {origin.name} itself; {advice}", code=BAD_WIRING)
            elif self._steps.setdefault(origin.name, origin) is not origin:
                advice = 'give each its own, as in @step("billing.charge")'
                raise Refused(f"two steps are named {origin.name!r}; {advice}", code=BAD_WIRING)
            contract = origin.contract_for(options.get("config") or {})
            call.is_ordered = call.is_ordered or contract.guarded or bool(options.get("effects"))
            if not contract.idempotent:
                options["idempotent"] = False
            self.nodes.task(call.id, origin.name, **options)
        else:
            self.children[call.id] = child = cast(Compiles, origin).compile()
            call.is_ordered = call.is_ordered or child.has_ordered
            self.nodes.subworkflow(call.id, child.as_child[0], **options)

    def _returns(self, callee: AnyCallee) -> Codec:
        if not callee.origin.is_step:
            return cast(Compiles, callee.origin).compile().returns
        try:
            return callee.interface.checked.returns
        except Mismatch as error:
            raise Refused(f"{callee.__name__} cannot be called: {error}", code=BAD_WIRING) from None

    def _node_options(self, callee: AnyCallee, arguments: dict[str, Any]) -> dict[str, Any]:
        options = {
            name: value for name, value in callee.call_options.items() if name not in ("id", *_FOLLOWERS)
        }
        for name in () if callee.origin.is_step else options.keys() - _OF_ANY_NODE:
            advice = f"give it to its steps, or to all of them as in @workflow({name}=...)"
            raise Refused(f"{callee.__name__} is a workflow, so a call of it takes no {name}; {advice}")
        if (retry := options.pop("retry", None)) is not None:
            options["safe_retry"] = Retry(retry, except_on=LASTING_ERRORS) if type(retry) is int else retry
        if isinstance(limits := options.get("limits"), Iterable | Limit):
            given = {**callee.interface.defaults, **arguments}
            options["limits"] = [
                self._limit(each, given) for each in ([limits] if isinstance(limits, Limit) else limits)
            ]
        if isinstance(resources := options.get("resources"), Mapping):
            options["resources"] = {role: self._declare(each) for role, each in resources.items()}
        return options

    def _limit(self, limit: Any, arguments: dict[str, Any]) -> Any:
        """A limit's key or weight may be a stand-in, or a function of some of the step's arguments."""
        for name in [each.name for each in dataclasses.fields(limit)] if isinstance(limit, Limit) else ():
            if callable(value := getattr(limit, name)):
                if not isinstance(value, StandIn):
                    chooser = Callee[..., Any](value, {})
                    value = value(
                        **follower_arguments(chooser, arguments, next(iter(arguments.values()), None))
                    )
                expression = _loosely(term_of(value, self.visible), f"the {name} of limit {limit.name!r}")
                limit = dataclasses.replace(limit, **cast(Any, {name: expression}))
        return limit

    def _declare(self, resource: Any) -> str:
        if not isinstance(resource, Resource):
            raise Refused(f"each of `resources` must be a Resource, not {resource!r:.80}")
        if resource.id not in self._resources:
            self.nodes.resource(**vars(resource))
        if self._resources.setdefault(resource.id, resource) != resource:
            raise Refused(f"two different resources have the id {resource.id!r}", code=BAD_WIRING)
        return resource.id

    def _add_followers(self, callee: AnyCallee, arguments: dict[str, Any], call: _Call) -> None:
        """Adds the call's compensator and handler. They read their values, as no data edge may feed them."""
        for option, edge in (("undo", "compensation"), ("on_error", "error")):
            if (follower := callee.call_options.get(option)) is None:
                continue
            if not isinstance(follower, Callee):
                raise Refused(f"{option} takes a step or a workflow, not {follower!r:.80}", code=BAD_WIRING)
            if option == "undo" and follower.call_options.keys() & set(_FOLLOWERS):
                raise Refused(
                    f"{follower.__name__} undoes, so it takes no undo or on_error", code=BAD_CONTROL
                )
            result = None if call.result.hint is NoneType else self.stand_in(call.result)
            try:
                given = follower_arguments(follower, arguments, result if option == "undo" else _THE_FAILURE)
            except Mismatch as error:
                message = f"{follower.__name__} cannot be the {option} of {callee.__name__}: {error}"
                raise Refused(message, code=BAD_WIRING) from None
            added = self._add_call(follower, given, self.new_id(follower.__name__), by_edge=False)
            self.nodes.edge(call.id, added.id, cast(Any, edge))
            call.is_ordered = call.is_ordered or added.is_ordered or option == "undo"
            call.handler = added if option == "on_error" else None

    def _add_outcome(self, call: _Call) -> tuple[str, Term]:
        """Adds the node that follows a call or else its handler, with the result of whichever succeeded."""
        calls = [call]
        while calls[-1].handler is not None:
            calls.append(calls[-1].handler)
        id, hint = self.new_id(f"{call.id}-outcome"), hints.union(each.result.hint for each in calls)
        if results := [each.result for each in calls if each.result.hint is not NoneType]:
            result = self.add_formula(id, terms.first_given(results, hint))
        else:
            self.nodes.barrier(id)
            result = call.result
        for each in calls:
            self.nodes.edge(each.id, id)
        return id, result


_THE_FAILURE: Any = object()
"""Stands for the error that a handler is told."""


def _shape(given: tuple[str, Port]) -> tuple[Any, ...]:
    """All that is written in an input's own element."""
    name, port = given
    value = None if isinstance(port.value, Output) else getattr(port.value, "written", port.value)
    return name, type(port.value), value, port.type, port.default, port.required


def _outputs(returns: Codec, is_body: bool) -> dict[str, Port]:
    """A loop needs a value from each item, even if that is None."""
    if returns.hint is not NoneType:
        return {RETURN: Port(type=returns.port_type, required=not returns.admits_none)}
    return {RETURN: Port(type="json", default="null")} if is_body else {}


def _failure_port(wanted: Codec, place: str) -> Port:
    if problem := problem_with(Failure, wanted.hint, may_be_none=False):
        raise Refused(f"{place} is told the error, so annotate it as Failure: it {problem}", code=BAD_WIRING)
    return Port(type=FAILURE_TYPE, required=False)


def _as_list(callee: AnyCallee, items: Any) -> Any:
    if isinstance(items, StandIn):
        return items
    if isinstance(items, str | bytes | Mapping | set | frozenset) or not isinstance(items, Iterable):
        raise Refused(f"{callee.__name__}.map takes a list, not {type(items).__name__}", code=BAD_WIRING)
    return list(items)


def _key(hint: Any, field: Any, variable: str, option: str) -> str | Expr | None:
    """The field as the loop names it, which is by its key in JSON. `"."` is the item itself."""
    if field is None or not isinstance(field, str):
        if field is not None:
            raise Refused(f"{option} names a field of the item, and is {field!r:.80}", code=BAD_WIRING)
        return None
    if field == ".":
        return Expr(variable)
    path, names = list[str | int](), field.split(".")
    while (
        names and (hint := hints.without_none(hint)) is not Any and hints.class_of(hint) not in hints.MAPPINGS
    ):
        found = terms.field_of(hint, names.pop(0))
        hint = found.hint
        path += found.path
    if any(isinstance(key, int) for key in path):
        raise Refused(f"{option} cannot name a field of a NamedTuple; use a dataclass", code=BAD_WIRING)
    if not names and (
        hints.fields_of(kind := hints.without_none(hint)) or hints.class_of(kind) in hints.SEQUENCES
    ):
        raise Refused(
            f"{option} must name text or a number, and {field!r} is {hints.name_of(hint)}", code=BAD_WIRING
        )
    return ".".join([*map(str, path), *names])


def _loosely(term: Term, place: str) -> Expr:
    """The term's expression, where no node can be added to work it out."""
    if term.loose is None:
        advice = "read a field that the step has worked out, or compare plain numbers and text"
        raise Refused(f"{place} is more than an expression can say; {advice}", code=BAD_WIRING)
    return ports.not_an_edge(term.loose)
