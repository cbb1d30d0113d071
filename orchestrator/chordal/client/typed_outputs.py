"""Reads the outputs that a person has typed for a run, whichever interface they came through."""

from collections.abc import Mapping
from typing import Any

from chordal.client.run import Run
from chordal.rules.actions import event_ports
from chordal.rules.ports import output_ports, read_texts
from chordal_shared.errors import NotFound


def for_operation(run: Run, operation: str, texts: Mapping[str, str]) -> dict[str, Any]:
    program = run.read(lambda view: view.program)
    try:
        at = program.locate(operation)
    except (LookupError, ValueError):
        raise NotFound(f"run {run.id!r} has no operation {operation!r}") from None
    return read_texts(output_ports(at, texts), texts, "output")


def for_event(run: Run, event: str, texts: Mapping[str, str]) -> dict[str, Any]:
    return read_texts(run.read(lambda view: event_ports(view.program.plan, event)), texts, "output")
