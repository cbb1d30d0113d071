"""Lists runs."""

from contextlib import suppress
from typing import NotRequired, TypedDict

from chordal.client.run import Run
from chordal.history.listing import NEWEST_FIRST, UNFINISHED, Listed, list_runs
from chordal.history.unreadable import passing_over
from chordal.web.api.shapes import PageSize, page_of
from chordal.web.endpoints import ApiRequest, endpoint
from chordal.web.roles import Role
from chordal.web.run_progress import Reached, read_reached
from chordal_shared.errors import NotFound


class RunPage(TypedDict):
    runs: list[Listed]
    next: str | None
    progress: NotRequired[dict[str, Reached]]
    """For each unfinished run, if it was asked for."""


@endpoint("GET", "/runs", Role.VIEWER)
def runs(
    request: ApiRequest,
    outcome: str = "",
    workflow: str | None = None,
    failed_items: bool = False,
    search: str = "",
    sort: str = NEWEST_FIRST,
    progress: bool = False,
    before: str | None = None,
    limit: PageSize = 50,
) -> RunPage:
    """Lists runs, newest first by default."""
    ledger, outcomes = request.client.engine.ledger, list(filter(None, outcome.split(",")))
    listed = list_runs(
        ledger, outcomes, workflow, before, failed_items=failed_items, search=search, sort=sort
    )
    page = page_of("runs", listed, 0, limit)
    found: RunPage = {"runs": page["runs"], "next": page["next"] and page["runs"][-1].run}
    if progress:
        found["progress"] = {}
        for run_id in (one.run for one in found["runs"] if one.outcome in UNFINISHED):
            with passing_over(run_id), suppress(NotFound):
                found["progress"][run_id] = read_reached(Run(request.client, run_id))
    return found
