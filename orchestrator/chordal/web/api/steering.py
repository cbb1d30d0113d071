"""Changes the course of a run."""

from collections.abc import Mapping
from typing import Any

from chordal.client import answers
from chordal.web.api.shapes import Changed, changed
from chordal.web.endpoints import ApiRequest, endpoint
from chordal.web.roles import Role
from chordal_shared.errors import Refused


@endpoint("POST", "/runs/ID/cancel", Role.OPERATOR)
def cancel(request: ApiRequest, reason: str | None = None, compensate: bool = False) -> Changed:
    """Stops a run for good."""
    (run := request.run).cancel(reason, compensate=compensate)
    return changed(run)


@endpoint("POST", "/runs/ID/pause", Role.OPERATOR)
def pause(request: ApiRequest, reason: str | None = None) -> Changed:
    """Starts no more steps of a run."""
    (run := request.run).pause(reason)
    return changed(run)


@endpoint("POST", "/runs/ID/budget", Role.OPERATOR)
def budget(request: ApiRequest, budget: dict[str, str] | None, reason: str | None = None) -> Changed:
    """Changes what a run may spend of these units, each a decimal as text. Null removes the budget."""
    (run := request.run).set_budget(budget, reason)
    return changed(run)


@endpoint("POST", "/runs/ID/resume", Role.OPERATOR)
def resume(request: ApiRequest, reason: str | None = None, only_if_paused: bool = False) -> Changed:
    """Lets a paused run go on, or carries an ended one on as a new run."""
    run = request.run
    if not only_if_paused:
        return changed(run.resume(reason))
    if not run.unpause(reason):
        raise Refused(f"run {run.id!r} is no longer paused, so nothing was changed", code="CH-1614")
    return changed(run)


@endpoint("POST", "/runs/ID/signal", Role.OPERATOR)
def signal(
    request: ApiRequest, event: str, outputs: Mapping[str, Any] = {}, texts: Mapping[str, str] = {}
) -> Changed:
    """Sends a run an event."""
    run = request.run
    return changed(run, first=answers.signal(run, event, texts, outputs))
