"""Starts runs."""

from collections.abc import Mapping
from typing import Any

from chordal.client import answers
from chordal.rules.ports import input_ports
from chordal.web.api.shapes import Changed, changed
from chordal.web.endpoints import ApiRequest, endpoint
from chordal.web.roles import Role
from chordal.web.submissions import SentDocuments


@endpoint("POST", "/runs", Role.ADMIN)
def submit(
    request: ApiRequest,
    document: str,
    subworkflows: Mapping[str, str] = {},
    inputs: Mapping[str, Any] = {},
    texts: Mapping[str, str] = {},
    run_id: str | None = None,
    budget: dict[str, str] | None = None,
    group: str | None = None,
) -> Changed:
    """Starts a run of a document. With a `run_id`, it is safe to repeat."""
    client = request.client
    documents = SentDocuments(client.settings, subworkflows) if subworkflows else client.documents
    prepared = documents.prepare(document.encode())
    inputs = answers.merge_texts(input_ports(prepared.plan.graphs[0]), texts, inputs, "input")
    return changed(
        client.submit(prepared, inputs, run_id, group=group, budget=budget), warnings=prepared.warnings
    )
