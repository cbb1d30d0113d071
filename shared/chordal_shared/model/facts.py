"""The detail of a `facts` event: Chordal's own facts by name, and under `notes` what the step noted.

Ledger 1 and bundle 1 may also hold notes beside our facts, under any name. So a reader takes a fact for ours
only if it has our shape.
"""

from collections.abc import Mapping
from typing import Any

NOTES = "notes"
OWN_FACTS: dict[str, type] = {
    "artifacts": list,
    "environment": str,
    "cache": str,
    "cache_key": str,
    "cache_parts": dict,
    "cache_reason": str,
    "cache_not_kept": str,
}


def own_facts(detail: Mapping[str, Any]) -> dict[str, Any]:
    """Those that Chordal itself reads."""
    found = {name: detail[name] for name, kind in OWN_FACTS.items() if isinstance(detail.get(name), kind)}
    if records := artifact_records(found.pop("artifacts", None)):
        found["artifacts"] = records
    return found


def artifact_records(fact: object) -> list[dict[str, Any]]:
    """The entries of an `artifacts` fact that say what was read or written."""
    return [
        one
        for one in (fact if isinstance(fact, list) else ())
        if isinstance(one, dict)
        and all(isinstance(one.get(name), str) for name in ("id", "digest", "access"))
    ]


def as_fields(detail: Mapping[str, Any], taken: frozenset[str]) -> dict[str, Any]:
    """The detail as fields of a trace's event, which uses the names in `taken` for itself.

    A note is always under `notes`, and is a field too if nothing else could have its name.
    """
    own, nested = own_facts(detail), detail.get(NOTES, {})
    notes = dict(nested) if isinstance(nested, dict) else {NOTES: nested}
    reserved = taken | OWN_FACTS.keys()
    notes |= {name: fact for name, fact in detail.items() if name in reserved and own.get(name) != fact}
    free = {name: fact for name, fact in {**notes, **detail}.items() if name not in reserved}
    return {**free, **own, NOTES: notes} if notes else {**free, **own}
