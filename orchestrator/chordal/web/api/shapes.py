"""What the endpoints share: the types of their arguments, and the shapes of their answers."""

from collections.abc import Iterable
from itertools import islice
from typing import Annotated, Any, NotRequired, TypedDict, cast

from pydantic import Field

from chordal.client.run import Run

Offset = Annotated[int, Field(ge=0, le=2**40)]
PageSize = Annotated[int, Field(ge=1, le=1000)]
OperationId = Annotated[str, Field(min_length=1)]
GraphPrefix = Annotated[str, Field(pattern="^(.*/)?$")]
"""The prefix of a subworkflow's operations. It is empty for the run's own graph."""


class Changed(TypedDict):
    run: str
    outcome: str
    operation: NotRequired[str]
    first: NotRequired[bool]
    warnings: NotRequired[list[str]]


def changed(run: Run, **more: Any) -> Changed:
    return cast(Changed, {"run": run.id, "outcome": run.summary().outcome, **more})


def page_of(name: str, entries: Iterable[Any], start: int, limit: int) -> dict[str, Any]:
    page = list(islice(entries, start, start + limit + 1))
    return {name: page[:limit], "next": start + limit if len(page) > limit else None}
