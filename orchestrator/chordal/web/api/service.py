"""Describes the session and the API itself."""

from typing import Any

from chordal.web import openapi
from chordal.web.endpoints import ENDPOINTS, ApiRequest, endpoint
from chordal.web.roles import Role
from chordal_shared.ledger import indexes


@endpoint("GET", "/session", Role.VIEWER, internal=True)
def session(request: ApiRequest) -> Any:
    """Says who is asking, and how much waits for a person."""
    ledger = request.client.engine.ledger
    unsettled, conflicts, questions = indexes.sizes(ledger, "effects", "conflicts", "inbox")
    return {
        "user": request.client.by or None,
        "role": request.role.word,
        "namespace": ledger.settings.namespace,
        "effects": unsettled + conflicts,
        "questions": questions,
    }


@endpoint("GET", "/openapi.json", Role.VIEWER)
def description(request: ApiRequest) -> Any:
    """Gives this description of the API."""
    return openapi.document(ENDPOINTS, request.prefix)
