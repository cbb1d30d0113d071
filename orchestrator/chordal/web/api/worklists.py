"""Lists the effects and the questions that wait for a person."""

from typing import Any, TypedDict, cast

import msgspec

from chordal.history import worklists
from chordal.rules import approvals
from chordal.web.api.shapes import Offset, PageSize, page_of
from chordal.web.endpoints import ApiRequest, endpoint
from chordal.web.roles import Role


class EffectPage(TypedDict):
    effects: list[worklists.UnsettledEffect]
    next: int | None


@endpoint("GET", "/effects", Role.VIEWER)
def effects(
    request: ApiRequest, run: str | None = None, start: Offset = 0, limit: PageSize = 100
) -> EffectPage:
    """Lists the effects that are unknown or in conflict."""
    found = worklists.unsettled_effects(request.client.engine, _existing(request, run))
    return cast(EffectPage, page_of("effects", found, start, limit))


@endpoint("GET", "/inbox", Role.VIEWER)
def inbox(
    request: ApiRequest,
    run: str | None = None,
    approver: str | None = None,
    start: Offset = 0,
    limit: PageSize = 100,
) -> Any:
    """Lists the questions that wait for a person."""
    found = worklists.questions(request.client.engine, _existing(request, run), approver=approver)
    page = page_of("questions", found, start, limit)
    page["questions"] = [
        {
            **msgspec.to_builtins(each),
            "texts": {name: _as_text(value) for name, value in each.inputs.items()},
            "may_answer": request.role >= Role.APPROVER
            and any(approvals.may_answer(name, each.approvers, each.barred) for name in request.client.names),
        }
        for each in page["questions"]
    ]
    return page


def _existing(request: ApiRequest, run_id: str | None) -> str | None:
    """Raises `NotFound` for a mistyped id, which must not look like a run with nothing to settle."""
    return None if run_id is None else request.client.run(run_id).id


def _as_text(value: Any) -> str:
    """Formats a value for the person who approves it. A browser would round a long number."""
    return value if isinstance(value, str) else msgspec.json.format(msgspec.json.encode(value)).decode()
