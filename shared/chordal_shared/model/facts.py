"""Reads the detail of a `facts` event: Chordal's own facts by name, and under `notes` what the step noted.

Ledger 1 and bundle 1 may also hold notes beside our facts, under any name. So a reader takes a fact for ours
only if it has our shape.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from chordal_shared.errors import FreeText
from chordal_shared.model.events import EventLine

NOTES = "notes"


class OwnFacts(msgspec.Struct, omit_defaults=True):
    """The facts that Chordal itself reads."""

    environment: str | None = None
    cache: str | None = None
    """`hit`, `miss`, or why the cache was not used."""
    cache_key: str | None = None
    cache_parts: dict[str, Any] | None = None
    cache_reason: FreeText | None = None
    cache_not_kept: FreeText | None = None
    artifacts: Any = None
    """As `artifact_records` gives them."""


def own_facts(event: EventLine) -> OwnFacts:
    facts = event.decode(OwnFacts)
    facts.artifacts = artifact_records(facts.artifacts) or None
    return facts


def artifact_records(fact: object) -> list[Mapping[str, Any]]:
    """The entries of an `artifacts` fact that say what was read or written."""
    return [
        one
        for one in (fact if isinstance(fact, list) else ())
        if isinstance(one, dict)
        and all(isinstance(one.get(name), str) for name in ("id", "digest", "access"))
    ]


def artifacts_written(fact: object) -> list[Mapping[str, Any]]:
    return [one for one in artifact_records(fact) if one["access"] != "read"]


def as_fields(event: EventLine, taken: frozenset[str]) -> dict[str, Any]:
    """Returns the detail as fields of a trace's event, which uses the names in `taken` for itself.

    A note is always under `notes`, and is a field too if nothing else could have its name.
    """
    detail, own = event.details, msgspec.to_builtins(own_facts(event))
    nested = detail.get(NOTES, {})
    notes = dict(nested) if isinstance(nested, dict) else {NOTES: nested}
    reserved = taken.union(OwnFacts.__struct_fields__)
    notes |= {name: fact for name, fact in detail.items() if name in reserved and own.get(name) != fact}
    free = {name: fact for name, fact in {**notes, **detail}.items() if name not in reserved}
    return {**free, **own, NOTES: notes} if notes else {**free, **own}
