"""Checks values that come from outside against the ports that they are meant for."""

from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any

from chordal.rules.graph_index import OperationRef
from chordal_shared import values
from chordal_shared.errors import Refused
from chordal_shared.files.value import written
from chordal_shared.model.plan import Graph, Port
from chordal_shared.suggestions import closest

BAD_VALUE = "CH-1006"


def input_ports(graph: Graph) -> dict[str, Port]:
    """A run's inputs, by the names that callers use."""
    sources = {
        node: {port.name: port for port in graph.nodes[node].outputs}
        for node, _ in set(graph.inputs.values())
    }
    return {name: sources[node][port] for name, (node, port) in graph.inputs.items()}


def output_ports(ref: OperationRef, given: Iterable[str]) -> dict[str, Port]:
    """The outputs that a person may give an operation. A call has no ports, so it takes whatever is given."""
    if ref.scope.kind == "call":
        return {name: Port(name, "any", required=False) for name in given}
    return {port.name: port for port in ref.node.outputs}


def read_texts(ports: Mapping[str, Port], texts: Mapping[str, str], noun: str) -> dict[str, Any]:
    """Values as people type them, on the command line or in a form. `noun` is `input` or `output`."""
    if unknown := [name for name in texts if name not in ports]:
        raise Refused(unknown_port(ports, unknown[0], noun), code=BAD_VALUE)
    try:
        return {
            name: values.parse_text(text, ports[name].type, place=f"{noun} {name!r}")
            for name, text in texts.items()
        }
    except ValueError as error:
        raise Refused(str(error), code=BAD_VALUE) from None


def values_for_inputs(graph: Graph, given: Mapping[str, Any]) -> dict[str, Any]:
    return values_for(input_ports(graph), given, "input")


def values_for_outputs(ports: Mapping[str, Port], given: Mapping[str, Any]) -> dict[str, Any]:
    """As `values_for`, but null is no answer where one is required."""
    checked = values_for(ports, given, "output")
    for name, value in checked.items():
        if value is None and ports[name].required:
            advice = "; leave it out to take its default" if ports[name].default else ""
            raise ValueError(f"output {name!r} is required, so it cannot be null{advice}")
    return checked


def values_for(ports: Mapping[str, Port], given: Mapping[str, Any], noun: str) -> dict[str, Any]:
    """The values as JSON. Raises a `ValueError` that names every one that is unknown, missing or mistyped."""
    if not isinstance(given, Mapping):
        raise ValueError(f"{noun}s must map names to values, and are a {type(given).__name__}")
    problems = [unknown_port(ports, name, noun) for name in given if name not in ports]
    checked = {}
    for name, port in ports.items():
        if name in given:
            try:
                checked[name] = _as_json(given[name], port)
            except ValueError as error:
                problems.append(f"{noun} {name!r}{str(error).removeprefix('value')}")
        elif port.required and port.default is None:
            problems.append(f"{noun} {name!r}{f' ({port.type})' if port.type else ''} is missing")
    if problems:
        raise ValueError("; ".join(problems))
    return checked


def unknown_port(ports: Mapping[str, Port], name: str, noun: str) -> str:
    close = closest(str(name), ports)
    hint = f"did you mean {close!r}?" if close else f"there are: {', '.join(list(ports)[:20]) or 'none'}"
    return f"there is no {noun} {name!r} ({hint})"


def _as_json(value: Any, port: Port) -> Any:
    """The value as JSON. A date or bytes may be given as such, or as the text that JSON carries them in.

    A port of a domain type also takes what pydantic can write, such as a `Decimal` or a dataclass.
    """
    try:
        return values.to_json(value, port.type)
    except ValueError:
        if isinstance(value, Enum) or values.has_domain_type(port.type):
            from pydantic_core import to_jsonable_python

            value = to_jsonable_python(value, by_alias=True, round_trip=True, fallback=_written)
        return values.to_json(values.from_json(value, port.type), port.type)


def _written(value: Any) -> Any:
    try:
        return written(value)
    except TypeError as error:
        raise ValueError(f"value: {error}") from None
