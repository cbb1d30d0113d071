"""The events of one operation, also where it is part of an item that the cache answered for whole."""

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from chordal.history.view import RunView
from chordal_shared.model.events import EventLine, FactsEvent, ReusedEvent
from chordal_shared.model.operation_id import item_round, node_of
from chordal_shared.model.records import CachedOperation, Operation


def events_of(view: RunView, operation: str) -> list[EventLine]:
    """A cached operation began and ended with its item, and its item's record has the rest."""
    item = item_round(operation)
    held = (view.get(item, Operation) or Operation()).cached_operations if item else ()
    inner = next((one for one in held if one.node == node_of(operation)), None)
    lines = list(view.events(mentioning=item if item and inner else operation))
    own = [line for line in lines if line.operation == operation]
    if inner is None:
        return own
    moves = [replace(line, operation=operation) for line in lines if line.operation == item and line.is_move]
    return [*moves[:-1], *_hit(inner, moves[-1], own), moves[-1]]


def _hit(inner: CachedOperation, end: EventLine, noted: list[EventLine]) -> list[EventLine]:
    if inner.cached_by is None:
        return []
    facts = {"cache_key": inner.cache_key, **(noted[0].details if noted else {}), "cache": "hit"}
    details = {FactsEvent.NAME: facts, ReusedEvent.NAME: ReusedEvent("cache", inner.cached_by)}
    return [replace(end, event=name, detail=Raw(msgspec.json.encode(one))) for name, one in details.items()]
