"""Changes the course of a run."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any, TypedDict

from chordal.client import answers
from chordal.history.limits import spending_of
from chordal.history.view import RunView
from chordal.rules.limits.budgets import exhaustion
from chordal.web.api.family import family_of
from chordal.web.api.shapes import Changed, changed
from chordal.web.endpoints import ApiRequest, BadRequest, endpoint
from chordal.web.roles import Role
from chordal_shared.errors import Refused
from chordal_shared.model.fields import OUT_OF_BUDGET


class Spending(TypedDict):
    budget: dict[str, str]
    spent: dict[str, str]
    paused_because: str | None


@endpoint("POST", "/runs/ID/cancel", Role.OPERATOR)
def cancel(
    request: ApiRequest, reason: str | None = None, compensate: bool = False, seen: str | None = None
) -> Changed:
    """Stops a run for good."""
    (run := request.run).cancel(reason, compensate=compensate, only_if=seen)
    return changed(run)


@endpoint("POST", "/runs/ID/pause", Role.OPERATOR)
def pause(request: ApiRequest, reason: str | None = None, seen: str | None = None) -> Changed:
    """Starts no more steps of a run."""
    (run := request.run).pause(reason, only_if=seen)
    return changed(run)


@endpoint("GET", "/runs/ID/budget", Role.VIEWER)
def spending(request: ApiRequest) -> Spending:
    """Gives a run's budget and what it has spent, each a decimal as text."""

    def read(view: RunView) -> Spending:
        (most, spent), is_out = spending_of(view), view.fields([OUT_OF_BUDGET])[0] is not None
        why = exhaustion(most, spent) if is_out and view.result() is None else None
        return {"budget": _as_texts(most), "spent": _as_texts(spent), "paused_because": why}

    return request.run.read(read)


@endpoint("POST", "/runs/ID/budget", Role.OPERATOR)
def budget(
    request: ApiRequest,
    budget: dict[str, str] | None,
    reason: str | None = None,
    only_if: dict[str, str] | None = None,
) -> Changed:
    """Changes what a run may spend of these units, each a decimal as text. Null removes the budget."""
    (run := request.run).set_budget(budget, reason, only_if=only_if)
    return changed(run)


@endpoint("POST", "/runs/ID/resume", Role.OPERATOR)
def resume(
    request: ApiRequest,
    reason: str | None = None,
    only_if_paused: bool = False,
    rerun: list[str] | None = None,
    after: str | None = None,
) -> Changed:
    """Lets a paused run go on, or carries an ended one on as a new run."""
    run = request.run
    if only_if_paused:
        if rerun or after is not None:
            raise BadRequest("`rerun` and `after` are for a run that has ended, and `only_if_paused` is not")
        if not run.unpause(reason):
            raise Refused(f"run {run.id!r} is no longer paused, so nothing was changed", code="CH-1614")
        return changed(run)
    if after is None:
        return changed(run.resume(reason, rerun=rerun or ()))
    # Starting is refused in its turn if the family grows after the continuation has read it.
    following = run.continuation("resume", rerun=rerun or (), reason=reason)
    if (latest := family_of(request)[-1]) != after:
        message = f"the latest run of this family is {latest!r}, and not {after!r}, so nothing was started"
        raise Refused(message, code="CH-5055")
    return changed(following.start())


@endpoint("POST", "/runs/ID/signal", Role.OPERATOR)
def signal(
    request: ApiRequest, event: str, outputs: Mapping[str, Any] = {}, texts: Mapping[str, str] = {}
) -> Changed:
    """Sends a run an event."""
    run = request.run
    return changed(run, first=answers.signal(run, event, texts, outputs))


def _as_texts(amounts: Mapping[str, Decimal]) -> dict[str, str]:
    return {unit: f"{amount:f}" for unit, amount in amounts.items()}
