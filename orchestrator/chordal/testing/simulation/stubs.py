"""Puts scripts where a real run has steps."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from chordal.language.expressions.evaluation import evaluate
from chordal.language.expressions.formulas import formula_of
from chordal.rules.attempts.claims import StepTerms
from chordal.rules.graph_index import OperationRef
from chordal.rules.operations.endings import timeout_failure
from chordal.rules.ports import unknown_port
from chordal.testing.simulation.answers import Answer, BadScenario, Fail, Ok, as_answer
from chordal.testing.simulation.files import made_up
from chordal_shared import identities, values
from chordal_shared.amounts import by_unit
from chordal_shared.durations import usable_seconds
from chordal_shared.errors import Failure, StepError
from chordal_shared.model.attempt import Contract, Invocation, Report
from chordal_shared.model.plan import Node, Plan, Port
from chordal_shared.steps.context import Context
from chordal_shared.steps.signature import Mismatch, Signature

_STAND_IN = "simulated"
_CONTROL = ("decision", "loop", "parallel", "barrier", "wait")


class OpenCatalog:
    """A catalog that has every step, and takes the document's word for its idempotence."""

    def terms(self, node: Node) -> StepTerms:
        return StepTerms(Contract().under(node), None)

    def target(self, invocation: Invocation) -> None:
        return None


def with_stand_ins(plan: Plan, scripted: set[tuple[int, str]]) -> tuple[Plan, list[str]]:
    """The plan with a step wherever a script may answer, and a note for each script that has no effect."""
    graphs, notes = [], []
    for number, graph in enumerate(plan.graphs):
        undoers = {route.target for node in graph.nodes.values() for route in node.compensators}
        repeated = undoers | {node.loop.body for node in graph.nodes.values() if node.loop}
        nodes = {}
        for name, node in graph.nodes.items():
            has_script = (number, name) in scripted
            if has_script and node.type in _CONTROL and name not in repeated:
                notes.append(f"The script for {name!r} has no effect, as it is a {node.type} node.")
                has_script = False
            nodes[name] = _stand_in(node, has_script=has_script, at_top=not number)
        graphs.append(replace(graph, nodes=nodes))
    return replace(plan, graphs=tuple(graphs)), notes


def _stand_in(node: Node, *, has_script: bool, at_top: bool) -> Node:
    if node.impl or node.type == "human" or (formula_of(node) and not has_script):
        return node
    if has_script or node.type in ("task", "transform") or (node.type == "source" and at_top):
        return replace(node, impl=_STAND_IN, loop=None, wait=None, subworkflow=None)
    if node.type == "source":
        # A default answer, such as [1, 2] for any array, need not be of the type that a child asks for.
        return replace(node, outputs=tuple(replace(port, type=None) for port in node.outputs))
    return node


def ask(function: Callable[..., Any], ref: OperationRef, invocation: Invocation) -> Answer:
    """Calls it as a worker would. Any exception but `StepError` is the test's own, and is let through."""
    context = Context(
        run_id=invocation.run_id,
        node=ref.node.id,
        operation=ref.id,
        iteration_path=invocation.iteration,
        attempt=invocation.attempt,
        fence=invocation.fence,
        config=ref.node.config,
        idempotency_key=identities.idempotency_key(invocation.key_seed),
        outputs={port.name: port.type for port in ref.node.outputs},
    )
    function = getattr(function, "function", function)
    try:
        arguments = Signature(function, partial=True).bind(context, invocation.inputs, ref.node.inputs)
    except (Mismatch, values.BadValue) as error:
        raise BadScenario(f"the function for {ref.id!r} cannot be called: {error}") from None
    try:
        result = function(**arguments)
        if inspect.iscoroutine(result):
            import asyncio

            result = asyncio.run(result)
    except StepError as error:
        return Fail(
            error.error_class,
            error.message,
            charges=context.charges,
            retry_after=usable_seconds(error.retry_after),
        )
    if hasattr(type(result), "model_dump"):
        result = values.dump_model(result)
    answer = as_answer({} if result is None else result, f"the function for {ref.id!r}")
    return (
        dataclasses.replace(answer, charges=context.charges)
        if isinstance(answer, Ok | Fail) and answer.charges is None
        else answer
    )


def default_outputs(node: Node) -> dict[str, Any]:
    return {port.name: _default(node, port) for port in node.outputs}


def _default(node: Node, port: Port) -> Any:
    if (node.type == "source" or port.name == values.RETURN) and port.default is not None:
        return evaluate(port.default, None)  # type: ignore[arg-type]  # A literal reads no scope.
    kind = port.type or ""
    if kind in ("file", "folder"):
        return made_up(kind, f"{node.id}.{port.name}")
    if kind in ("array<file>", "array<folder>"):
        return [made_up(kind[6:-1], f"{node.id}.{port.name}.{number}") for number in (1, 2)]
    if kind.startswith("array"):
        return [1, 2]
    defaults: dict[str, Any] = {"number": 1, "integer": 1, "boolean": True, "json": {}, "map": {}}
    return defaults.get(kind, f"{node.id}.{port.name}")


def report_of(answer: Answer, ref: OperationRef, defaults: Mapping[str, Any]) -> Report:
    if not isinstance(answer, Ok | Fail):
        return Report("declined", failure=timeout_failure(ref))
    try:
        charges = None if answer.charges is None else by_unit(answer.charges)
        if isinstance(answer, Fail):
            failure = Failure(
                StepError("").code, answer.message, answer.error_class, None, answer.retry_after
            )
            return Report("declined", failure=failure, charges=charges)
        return Report("returned", _encoded(answer, ref.node, defaults), charges=charges)
    except ValueError as error:
        raise BadScenario(f"the scenario for {ref.id!r}: {error}") from None


def _encoded(answer: Ok, node: Node, defaults: Mapping[str, Any]) -> dict[str, bytes]:
    if answer.outputs is None or answer.any_port:
        given = defaults if answer.outputs is None else answer.outputs
        return {name: values.encode(value) for name, value in given.items()}
    ports = {port.name: port for port in node.outputs}
    for name in answer.outputs:
        if ports and name not in ports:
            raise ValueError(unknown_port(ports, name, "output"))
    return {
        name: values.encode_as(value, ports[name].type if ports else None, place=f"output {name!r}")
        for name, value in answer.outputs.items()
    }
