"""Draws a run's graph and its timeline."""

from typing import Annotated, Any

from pydantic import Field

from chordal.web import graph_page, timeline
from chordal.web.api.shapes import GraphPrefix, Offset, OperationId, PageSize
from chordal.web.drawing import drawn_plan
from chordal.web.endpoints import ApiRequest, endpoint
from chordal.web.roles import Role

Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@endpoint("GET", "/runs/ID/graph", Role.VIEWER, internal=True)
def graph(request: ApiRequest, within: GraphPrefix = "") -> Any:
    """Draws a run's graph, or a subworkflow's."""
    return request.read(graph_page.drawing, within)


@endpoint("GET", "/runs/ID/states", Role.VIEWER, internal=True)
def states(request: ApiRequest, within: GraphPrefix = "") -> Any:
    """Gives the state of each box of a graph."""
    return request.read(graph_page.states, within)


@endpoint("GET", "/runs/ID/place", Role.VIEWER, internal=True)
def place(request: ApiRequest, operation: OperationId) -> Any:
    """Says which box of which graph shows an operation."""
    return graph_page.place(request.read(drawn_plan), operation)


@endpoint("GET", "/runs/ID/timeline", Role.VIEWER, internal=True)
def slot_timeline(request: ApiRequest, since: Seconds = 0, until: Seconds | None = None) -> Any:
    """Says what each slot did for a run between two times, and what its critical path was."""
    return request.read(timeline.timeline, request.client.engine.ledger.now(), since, until)


@endpoint("GET", "/runs/ID/attempts", Role.VIEWER, internal=True)
def attempts(
    request: ApiRequest,
    sort: timeline.Order = "-seconds",
    search: str = "",
    critical: bool = False,
    start: Offset = 0,
    limit: PageSize = 100,
) -> Any:
    """Lists a run's attempts by how long they took, or by when they began."""
    now = request.client.engine.ledger.now()
    return request.read(timeline.attempts, now, sort, search, critical, start, limit)
