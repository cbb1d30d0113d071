"""Gives the scripts and the made-up values of a simulation the types of a typed workflow."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from chordal.authoring.typed import terms
from chordal.authoring.typed.compiled import Compiled
from chordal.testing.replacements import call_in_place
from chordal.testing.simulation.answers import Answer, BadScenario, Ok, Script
from chordal.testing.simulation.files import made_up
from chordal_shared.files.value import File, Folder
from chordal_shared.model.plan import Node, Plan
from chordal_shared.steps import hints
from chordal_shared.steps.composition import Callee
from chordal_shared.steps.context import Context
from chordal_shared.steps.signature import Mismatch
from chordal_shared.values import RETURN, BadValue

_DEEPEST = 6


def types_by_graph(plan: Plan, root: Compiled | None) -> dict[int, Compiled]:
    """Those of each of the plan's graphs, by its number. Empty for a document."""
    found = {0: root} if root else {}
    for number in (pending := list(found)):
        for name, child in found[number].children.items():
            use = plan.graphs[number].nodes[name].subworkflow
            if use and use.graph is not None and use.graph not in found:
                found[use.graph] = child
                pending.append(use.graph)
    return found


def typed_scenario(scenario: Mapping[Any, Any], graphs: Mapping[int, Compiled]) -> dict[str, Any]:
    """The scenario with outputs in place of typed values, and with every node of a step in place of it."""
    scripts = {}
    for given, script in sorted(scenario.items(), key=lambda pair: isinstance(pair[0], str)):
        for target in [given] if isinstance(given, str) else _nodes_calling(given, graphs[0]):
            node = target.partition("@")[0].rpartition("/")[2]
            types = next((each for each in graphs.values() if node in each.callees), None)
            scripts[target] = script if types is None else _typed(script, types, node)
    return scripts


def _nodes_calling(callee: Any, root: Compiled) -> list[str]:
    def find(types: Compiled, prefix: str) -> Iterator[str]:
        for node, called in types.callees.items():
            if isinstance(callee, Callee) and called is callee.origin:
                # A plain name means the top workflow's node if it has one.
                yield (
                    node
                    if not prefix or node not in root.callees or root.callees[node] is called
                    else prefix + node
                )
            elif node in types.children:
                yield from find(types.children[node], f"{prefix}{node}/")

    if not (found := list(find(root, ""))):
        raise BadScenario(f"the scenario has {callee!r:.80}, which the workflow never calls")
    return found


def _typed(script: Any, types: Compiled, node: str) -> Any:
    returns = types.result_of(node)

    def answer(given: Any) -> Script:
        if isinstance(given, Answer) and not (isinstance(given, Ok) and given.outputs is not None):
            return given
        ok = given if isinstance(given, Ok) else Ok()
        value = ok.outputs if ok is given else given
        if isinstance(value, Mapping) and value.keys() == {RETURN}:
            value = value[RETURN]
        try:
            outputs = {} if returns.hint is NoneType else {RETURN: returns.accept(value, "its result")}
        except BadValue as error:
            raise BadScenario(f"the scenario for {node!r}: {error}") from None
        return dataclasses.replace(ok, outputs=outputs)

    def one(given: Any) -> Script:
        return _calling(given, types.callees[node], answer) if callable(given) else answer(given)

    gives_list = returns.port_type.startswith(("array", "json"))
    if isinstance(script, list) and (
        not gives_list or any(callable(s) or isinstance(s, Answer) for s in script)
    ):
        return [one(each) for each in script]
    return one(script)


def _calling(
    function: Callable[..., Any], callee: Callee[..., Any], answer: Callable[[Any], Script]
) -> Script:
    interface = callee.interface

    def script(ctx: Context, **inputs: Any) -> Any:
        try:
            given = {
                name: interface.codec(name).load(value, f"input {name!r}") for name, value in inputs.items()
            }
            in_order = {
                name: interface.defaults.get(name) for name in interface.parameters if name != interface.rest
            }
            result = call_in_place(function, ctx, in_order | given)
        except (Mismatch, BadValue) as error:
            raise BadScenario(f"the function for {ctx.operation!r} cannot be called: {error}") from None
        if inspect.iscoroutine(result):
            import asyncio

            result = asyncio.run(result)
        return answer(result)

    return script


def made_up_outputs(node: Node, types: Compiled) -> dict[str, Any]:
    """JSON of the right type for each output that has no default."""
    if node.id in types.callees:
        found = {RETURN: types.result_of(node.id)}
    elif node.type == "source":
        found = {name: types.interface.codec(name) for name in types.interface.parameters}
    else:
        found = types.answers.get(node.id, {})
    return {
        port.name: example(found[port.name].hint) if port.required or node.id in types.callees else None
        for port in node.outputs
        if port.name in found and port.default is None
    }


def example(hint: Any, number: int = 1, depth: int = 0) -> Any:
    """JSON of this type. Examples with different numbers differ, so that items have keys of their own."""
    if get_origin(hints.bare(hint)) is Literal:
        return getattr(first := get_args(hints.bare(hint))[0], "value", first)
    if depth > _DEEPEST and hints.admits_none(hint):
        return None
    kind = hints.class_of(hint := hints.choices(hints.without_none(hint))[0])
    if hints.is_enum(kind):
        return next(iter(kind)).value
    if kind in (File, Folder):
        return made_up(kind.kind, f"{kind.kind}{number}")
    if kind in hints.KINDS:
        first = hints.KINDS[kind].example
        if isinstance(first, str) and (first.endswith("1") or kind is str):
            return f"{first.removesuffix('1')}{number}"
        return first * number if kind in (int, float) else first
    if places := terms.places_of(hint):
        return [example(each, number, depth + 1) for each in places]
    if kind in hints.SEQUENCES:
        return [example(hints.element_of(hint), n, depth + 1) for n in (1, 2) if depth <= _DEEPEST]
    fields = hints.fields_of(hint) or {}
    made = {field.path[0]: example(field.hint, number, depth + 1) for field in fields.values()}
    return None if kind is NoneType else made
