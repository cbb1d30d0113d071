"""Turns a node's `inputs` and `outputs` options into ports, and refuses those that make no sense."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from chordal.authoring import operators
from chordal.authoring.operators import Expr, Output
from chordal.authoring.options import several
from chordal.authoring.parts import NOTHING, NodeOptions, Port
from chordal_shared.errors import Refused


def input_port(name: str, given: Any) -> Port:
    port = given if isinstance(given, Port) else Port(given)
    if port.when is not None and not isinstance(port.value, Output):
        raise Refused(f"input {name!r}: a port's `when` needs another node's output as its value")
    if not (isinstance(port.value, str) and operators.has_marks(port.value)):
        return port
    if "${" in port.value:
        raise Refused(
            f"input {name!r}: {operators.plain(port.value)!r} is a plain string; wrap it in Expr(...)"
        )
    return replace(port, value=operators.as_mixed_text(port.value))


def refuse_unused(type: str, inputs: Mapping[str, Port], options: NodeOptions) -> None:
    """Refuses what a node with no step would never use. An input that reads a node at least waits for it."""
    directions = set(options.get("artifacts", {}).values())
    # A person can read a file with no step.
    if options.get("resources") or directions - ({"in"} if type == "human" else set()):
        raise Refused(f"this {type} calls no step, so it would never use its resources or artifacts")
    for name, port in inputs.items() if type not in ("sink", "human", "subworkflow") else ():
        if not isinstance(port.value, Expr) and port.value is not NOTHING:
            raise Refused(f"a {type} passes no input on, so {name!r} would reach no step")


def output_ports(outputs: Mapping[str, str | Port | None] | Sequence[str]) -> dict[str, Port]:
    if not isinstance(outputs, Mapping):
        outputs = dict.fromkeys(several(outputs, str, "a name", "outputs"))
    ports = {name: port if isinstance(port, Port) else Port(type=port) for name, port in outputs.items()}
    for name, port in ports.items():
        if port.value is not NOTHING or port.when is not None:
            raise Refused(f"output {name!r} takes no value and no `when`; for its type write Port(type=...)")
    return ports
