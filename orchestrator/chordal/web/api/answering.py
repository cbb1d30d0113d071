"""Answers questions and settles effects.

`texts` are values as a form gives them, to be read by their ports' types. `json_texts` are read as JSON.
"""

from collections.abc import Mapping
from typing import Any

from chordal.client import answers
from chordal.rules.actions import Resolution
from chordal.web import cards
from chordal.web.api.shapes import Changed, OperationId, changed
from chordal.web.endpoints import ApiRequest, endpoint
from chordal.web.roles import Role
from chordal_shared.model.plan import Port


@endpoint("GET", "/runs/ID/answer", Role.VIEWER, internal=True)
def answer(request: ApiRequest, operation: OperationId, attempt: int | None = None) -> Any:
    """Says who answered a question, or who resolved the effect of an attempt."""
    return request.read(cards.answer, operation, attempt)


@endpoint("GET", "/runs/ID/consequences", Role.VIEWER, internal=True)
def consequences(request: ApiRequest, operation: OperationId) -> Any:
    """Says what would follow from each resolution of an effect."""
    return request.read(cards.consequences, operation)


@endpoint("POST", "/runs/ID/decide", Role.APPROVER)
def decide(
    request: ApiRequest,
    operation: OperationId,
    outputs: Mapping[str, Any] = {},
    texts: Mapping[str, str] = {},
    json_texts: Mapping[str, str] = {},
    shown: str | None = None,
) -> Changed:
    """Answers a human node."""
    run = request.run
    operation = run.find_question(operation)
    outputs = answers.outputs_of(run, operation, texts, _with_json(outputs, json_texts))
    return changed(run, operation=run.decide(operation, outputs, shown=shown))


@endpoint("POST", "/runs/ID/resolve", Role.OPERATOR)
def resolve(
    request: ApiRequest,
    operation: OperationId,
    resolution: Resolution,
    reason: str,
    outputs: Mapping[str, Any] = {},
    texts: Mapping[str, str] = {},
    json_texts: Mapping[str, str] = {},
    attempt: int | None = None,
) -> Changed:
    """Says what became of an unknown effect."""
    run = request.run
    operation = run.find_effect(operation)
    outputs = answers.outputs_of(run, operation, texts, _with_json(outputs, json_texts))
    return changed(run, operation=run.resolve(operation, resolution, outputs, reason=reason, attempt=attempt))


@endpoint("POST", "/runs/ID/acknowledge", Role.OPERATOR)
def acknowledge(
    request: ApiRequest, operation: OperationId, reason: str, attempt: int | None = None
) -> Changed:
    """Takes a conflict off the list of effects."""
    run = request.run
    return changed(run, operation=run.acknowledge(operation, reason=reason, attempt=attempt))


def _with_json(outputs: Mapping[str, Any], json_texts: Mapping[str, str]) -> dict[str, Any]:
    ports = {name: Port(name, type="json") for name in json_texts}
    return answers.merge_texts(ports, json_texts, outputs, "output")
