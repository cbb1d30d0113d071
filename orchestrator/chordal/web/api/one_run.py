"""Describes one run."""

from collections.abc import Callable
from itertools import islice
from typing import Any, TypedDict, cast

from chordal.history import event_log
from chordal.history.items import ItemRecord, read_items
from chordal.history.view import RunView
from chordal.web import log_pages, run_page, step_panel
from chordal.web.api.shapes import Offset, OperationId, PageSize, page_of
from chordal.web.endpoints import ApiRequest, endpoint
from chordal.web.item_table import ItemQuery, ItemTable, Sort, loops_of
from chordal.web.roles import Role
from chordal.web.step_details import details_of
from chordal_shared.ledger import indexes
from chordal_shared.model.logs import Log


class ItemPage(TypedDict):
    items: list[ItemRecord]
    next: int | None


class LogPage(TypedDict):
    logs: list[Log]
    next: int | None


@endpoint("GET", "/runs/ID", Role.VIEWER)
def status(request: ApiRequest) -> Any:
    """Gives a run's outcome, nodes, outputs and errors."""
    return request.run.status().to_json()


@endpoint("GET", "/runs/ID/overview", Role.VIEWER)
def overview(request: ApiRequest) -> Any:
    """Gives a run's outcome, counts and times, at the same cost for a run of any size."""
    return request.read(run_page.overview)


@endpoint("GET", "/runs/ID/waiting", Role.VIEWER)
def waiting(request: ApiRequest) -> Any:
    """Says what keeps a run from moving."""
    return {"waiting_for": request.run.waiting_for()}


@endpoint("GET", "/runs/ID/loops", Role.VIEWER, internal=True)
def loops(request: ApiRequest) -> Any:
    """Lists the loops that lie in no other."""
    return {"loops": request.read(loops_of)}


@endpoint("GET", "/runs/ID/members", Role.VIEWER, internal=True)
def members(
    request: ApiRequest,
    of: OperationId,
    search: str = "",
    state: str = "",
    sort: Sort = "index",
    start: Offset = 0,
    limit: PageSize = 100,
) -> Any:
    """Searches, filters and sorts the items of one loop."""
    table = item_table(request, of)
    return request.read(lambda view: table(view).page(ItemQuery(search, state, sort), start, limit))


@endpoint("GET", "/runs/ID/operation", Role.VIEWER, internal=True)
def one_operation(request: ApiRequest, operation: OperationId, start: Offset = 0) -> Any:
    """Describes one operation, with its events and logs from a write on."""
    return request.read(step_panel.operation, operation, start)


@endpoint("GET", "/runs/ID/latest-logs", Role.VIEWER, internal=True)
def latest_logs(
    request: ApiRequest, search: str = "", start: Offset = 0, before: Offset | None = None
) -> Any:
    """Gives the last logs between two writes, and those of the steps that are running."""
    return request.read(log_pages.latest_logs, search, start, before)


@endpoint("GET", "/runs/ID/details", Role.VIEWER, internal=True)
def details(request: ApiRequest, operation: OperationId) -> Any:
    """Gives an operation's inputs, its node's name and description, and when its effect was sent."""
    return request.read(details_of, [operation])[operation]


@endpoint("GET", "/runs/ID/trace", Role.VIEWER)
def trace(request: ApiRequest, start: Offset = 0, limit: PageSize = 100) -> Any:
    """Lists a run's events, in order."""
    return request.run.read(lambda view: page_of("events", event_log.events(view), start, limit))


@endpoint("GET", "/runs/ID/logs", Role.VIEWER)
def logs(request: ApiRequest, node: str | None = None, start: Offset = 0, limit: PageSize = 100) -> LogPage:
    """Lists what a run's attempts printed and logged."""
    return cast(LogPage, page_of("logs", request.run.logs(node), start, limit))


@endpoint("GET", "/runs/ID/items", Role.VIEWER)
def items(
    request: ApiRequest, node: str, failed: bool = False, start: Offset = 0, limit: PageSize = 100
) -> ItemPage:
    """Lists a loop's items, with the value or the error of each."""
    found = read_items(request.client.engine, request.run_id, node, start, only_failed=failed)
    page = list(islice(found, limit + 1))
    following = page[limit][0] if len(page) > limit else None
    return {"items": [record.as_shown() for _, record in page[:limit]], "next": following}


def item_table(request: ApiRequest, loop: str) -> Callable[[RunView], ItemTable]:
    ledger = request.client.engine.ledger
    pages = (page for index in ("effects", "inbox") for page in indexes.pages(ledger, index, request.run_id))
    attended = [indexes.split(entry)[1] for page in pages for entry in page]
    return lambda view: ItemTable(view, loop, attended)
