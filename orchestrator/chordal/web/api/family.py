"""A run's family, and what carrying it on would do."""

from collections.abc import Sequence
from threading import Lock
from typing import Any, TypedDict

from cachetools import LRUCache, cached

from chordal.client.run import Run
from chordal.history.listing import Listed, describe_runs
from chordal.reuse.family import members_of
from chordal.reuse.forecast import MAY_BE_CACHED
from chordal.web.endpoints import ApiRequest, endpoint
from chordal.web.roles import Role
from chordal_shared.errors import ChordalError
from chordal_shared.model.records import Lineage

_MOST_MEMBERS = 20
_MOST_LISTED = 50


class FamilyMember(TypedDict):
    run: str
    outcome: str
    by: str | None
    kind: str | None
    """`resume` or `fork`. None for the first, and for one whose evidence cannot be read."""
    source: str | None


class Family(TypedDict):
    members: list[FamilyMember]
    left_out: int


@endpoint("GET", "/runs/ID/family", Role.VIEWER)
def family(request: ApiRequest) -> Family:
    """Lists a run with those that it carries on and those that carry it on, oldest first."""
    members = family_of(request)
    at = members.index(request.run_id)
    near = {members[0], *members[max(at - 1, 0) : at + 2], *members[-_MOST_MEMBERS:]}
    listed = describe_runs(request.client.engine.ledger, {name: 0.0 for name in members if name in near})
    return {"members": [_member(request, one) for one in listed], "left_out": len(members) - len(near)}


@endpoint("POST", "/runs/ID/forecast", Role.OPERATOR, slow=True)
def forecast(request: ApiRequest, rerun: list[str] | None = None) -> Any:
    """Says what resuming an ended run would reuse and what it would run. It changes nothing."""
    latest = family_of(request)[-1]
    found = request.run.continuation("resume", rerun=rerun or ()).forecast
    lists = {action: getattr(found, action) for action in found.__struct_fields__}
    lists["run"] = sorted(found.run, key=lambda entry: entry.why.endswith(MAY_BE_CACHED))
    return {
        "after": latest,
        "may_be_cached": sum(entry.why.endswith(MAY_BE_CACHED) for entry in found.run),
        "counts": {action: len(entries) for action, entries in lists.items()},
        **{
            action: [{"operation": entry.operation, "why": entry.why} for entry in entries[:_MOST_LISTED]]
            for action, entries in lists.items()
        },
    }


def family_of(request: ApiRequest) -> Sequence[str]:
    """A replay is a family by itself."""
    members = members_of(request.client.engine, request.read(lambda view: view.head.first_run))
    return members if request.run_id in members else [request.run_id]


def _member(request: ApiRequest, listed: Listed) -> FamilyMember:
    try:
        lineage = _lineage(Run(request.client, listed.run))
    except ChordalError:
        lineage = None
    return {
        "run": listed.run,
        "outcome": listed.outcome,
        "by": listed.by,
        "kind": lineage.kind if lineage else None,
        "source": lineage.source if lineage else None,
    }


# It never changes, and a sealed run's takes its bundle to read.
@cached(LRUCache(1000), key=lambda run: run.id, lock=Lock())
def _lineage(run: Run) -> Lineage | None:
    return run.read(lambda view: view.head.lineage)
