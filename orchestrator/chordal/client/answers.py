"""Signals, decisions and resolutions whose outputs a person typed, on a command line or into a form.

Each of `texts` is read by its port's type. `outputs` are further ones that are already values.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from chordal.client.run import Run
from chordal.rules.actions import event_ports
from chordal.rules.ports import BAD_VALUE, output_ports, read_texts
from chordal_shared.errors import NotFound, Refused
from chordal_shared.files.value import text_naming_files
from chordal_shared.model.plan import Port
from chordal_shared.values import BadValue, names_files, to_json

Texts = Mapping[str, str]
Values = Mapping[str, Any] | None


def signal(run: Run, event: str, texts: Texts, outputs: Values = None) -> bool:
    ports = run.read(lambda view: event_ports(view.program.plan, event))
    return run.signal(event, merge_texts(ports, texts, outputs, "output"))


def merge_texts(ports: Mapping[str, Port], texts: Texts, values: Values, noun: str) -> dict[str, Any]:
    """Reads the texts, and adds them to the values. `noun` is `input` or `output`."""
    typed, values = read_texts(ports, texts, noun), values or {}
    if both := typed.keys() & values.keys():
        raise Refused(f"{noun} {min(both)!r} is given twice, in {noun}s and in texts", code=BAD_VALUE)
    merged = {**values, **typed}
    for name in merged.keys() & ports.keys():
        # The port reports a value that does not fit, and the session decides whether it may be read.
        with suppress(BadValue), text_naming_files():
            if names_files(kind := ports[name].type):
                merged[name] = to_json(merged[name], kind)
    return merged


def outputs_of(run: Run, operation: str, texts: Texts, outputs: Values = None) -> dict[str, Any]:
    """Returns the outputs to decide or resolve the operation with."""
    program = run.read(lambda view: view.program)
    try:
        ref = program.locate(operation)
    except (LookupError, ValueError):
        raise NotFound(f"run {run.id!r} has no operation {operation!r}") from None
    return merge_texts(output_ports(ref, texts), texts, outputs, "output")
