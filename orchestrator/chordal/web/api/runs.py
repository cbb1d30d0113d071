"""Lists runs."""

from typing import TypedDict

from chordal.history.listing import NEWEST_FIRST, Listed, list_runs
from chordal.web.api.shapes import PageSize, page_of
from chordal.web.endpoints import ApiRequest, endpoint
from chordal.web.roles import Role


class RunPage(TypedDict):
    runs: list[Listed]
    next: str | None


@endpoint("GET", "/runs", Role.VIEWER)
def runs(
    request: ApiRequest,
    outcome: str = "",
    workflow: str | None = None,
    failed_items: bool = False,
    search: str = "",
    sort: str = NEWEST_FIRST,
    before: str | None = None,
    limit: PageSize = 50,
) -> RunPage:
    """Lists runs, newest first by default."""
    ledger, outcomes = request.client.engine.ledger, list(filter(None, outcome.split(",")))
    listed = list_runs(
        ledger, outcomes, workflow, before, failed_items=failed_items, search=search, sort=sort
    )
    page = page_of("runs", listed, 0, limit)
    return {"runs": page["runs"], "next": page["next"] and page["runs"][-1].run}
