"""Draws a run's graph and its timeline."""

from typing import Any

from chordal.web import run_page
from chordal.web.api.shapes import GraphPrefix
from chordal.web.drawing import drawn_plan
from chordal.web.endpoints import ApiRequest, endpoint
from chordal.web.roles import Role
from chordal.web.timeline import timeline


@endpoint("GET", "/runs/ID/graph", Role.VIEWER, internal=True)
def graph(request: ApiRequest, within: GraphPrefix = "") -> Any:
    """Draws a run's graph, or a subworkflow's."""
    return request.read(drawn_plan).graph_at(within).drawing


@endpoint("GET", "/runs/ID/states", Role.VIEWER, internal=True)
def states(request: ApiRequest, within: GraphPrefix = "") -> Any:
    """Gives the state of each box of a graph."""
    return request.read(run_page.states, within)


@endpoint("GET", "/runs/ID/timeline", Role.VIEWER, internal=True)
def slot_timeline(request: ApiRequest) -> Any:
    """Says what each slot did for a run, and when."""
    return request.read(timeline, request.client.engine.ledger.now())
