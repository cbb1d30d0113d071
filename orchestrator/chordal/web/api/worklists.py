"""Lists the effects and the questions that wait for a person."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import attrgetter
from threading import Lock
from typing import Any, NamedTuple, TypedDict

import msgspec
from cachetools import LRUCache
from msgspec.structs import asdict

from chordal.client.run import Run
from chordal.history.unreadable import passing_over
from chordal.history.worklist_search import EffectState, Filter, find_effects, find_questions
from chordal.history.worklists import UnsettledEffect
from chordal.rules import approvals
from chordal.web.api.shapes import Offset, PageSize
from chordal.web.endpoints import ApiRequest, BadRequest, endpoint
from chordal.web.roles import Role
from chordal.web.step_details import StepDetails, details_of
from chordal_shared.errors import NotFound


class _Attempt(NamedTuple):
    run: str
    operation: str
    attempt: int
    key: str
    is_conflict: bool

    @classmethod
    def of(cls, effect: UnsettledEffect) -> "_Attempt":
        return cls(effect.run, effect.operation, effect.attempt, effect.key, effect.status == "conflict")


# An attempt's details never change, and it takes the run's whole log to say when it was sent.
_remembered = LRUCache[_Attempt, StepDetails](2000)
_lock = Lock()


class DetailedEffect(UnsettledEffect, frozen=True):
    details: StepDetails | None = None
    """Null unless they were asked for."""


class EffectPage(TypedDict):
    effects: list[DetailedEffect]
    next: int | None
    total: int


@endpoint("GET", "/effects", Role.VIEWER)
def effects(
    request: ApiRequest,
    run: str | None = None,
    workflow: str | None = None,
    node: str | None = None,
    state: EffectState | None = None,
    search: str = "",
    sort: str = "",
    details: bool = False,
    start: Offset = 0,
    limit: PageSize = 100,
) -> EffectPage:
    """Lists the effects that are unknown or in conflict."""
    wanted = Filter(_existing(request, run), workflow, node, search, sort)
    found, following, total = find_effects(request.client.engine, wanted, state, start, limit)
    known = _details(request, found) if details else {}
    listed = [DetailedEffect(**asdict(one), details=known.get(_Attempt.of(one))) for one in found]
    return {"effects": listed, "next": following, "total": total}


@endpoint("GET", "/inbox", Role.VIEWER)
def inbox(
    request: ApiRequest,
    run: str | None = None,
    workflow: str | None = None,
    node: str | None = None,
    approver: str | None = None,
    mine: bool = False,
    search: str = "",
    sort: str = "",
    start: Offset = 0,
    limit: PageSize = 100,
) -> Any:
    """Lists the questions that wait for a person."""
    if mine and approver is not None:
        raise BadRequest("give `approver` or `mine`, not both")
    client, wanted = request.client, Filter(_existing(request, run), workflow, node, search, sort)
    names = client.names if mine else () if approver is None else (approver,)
    found, following, total = find_questions(client.engine, wanted, names, start, limit)
    questions = [
        {
            **msgspec.to_builtins(each),
            "texts": {name: _as_text(value) for name, value in each.inputs.items()},
            "may_answer": request.role >= Role.APPROVER
            and any(approvals.may_answer(name, each.approvers, each.barred) for name in client.names),
        }
        for each in found
    ]
    return {"questions": questions, "next": following, "total": total}


def _details(request: ApiRequest, found: Sequence[UnsettledEffect]) -> dict[_Attempt, StepDetails]:
    """A run that has gone, as that of a conflict may have, is left out."""
    attempts = sorted(map(_Attempt.of, found))
    with _lock:
        known = {one: _remembered[one] for one in attempts if one in _remembered}
    for run, own in groupby([one for one in attempts if one not in known], attrgetter("run")):
        with passing_over(run), suppress(NotFound):
            unseen = list(own)
            names = [one.operation for one in unseen]
            read = Run(request.client, run).read(partial(details_of, names=names))
            known |= {one: read[one.operation] for one in unseen}
    with _lock:  # The values of a conflict's run may be erased while it is listed.
        _remembered.update({one: details for one, details in known.items() if not one.is_conflict})
    return known


def _existing(request: ApiRequest, run_id: str | None) -> str | None:
    """Raises `NotFound` for a mistyped id, which must not look like a run with nothing to settle."""
    return None if run_id is None else request.client.run(run_id).id


def _as_text(value: Any) -> str:
    """Formats a value for the person who approves it. A browser would round a long number."""
    return value if isinstance(value, str) else msgspec.json.format(msgspec.json.encode(value)).decode()
