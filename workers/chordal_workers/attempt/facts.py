"""Gathers what an attempt leaves for the evidence: Chordal's own facts, and the step's notes."""

from typing import TYPE_CHECKING, Any

import msgspec

from chordal_shared.model.facts import NOTES
from chordal_shared.steps.builtin import BUILTIN_PREFIX
from chordal_workers.attempt.redaction import SECRETS

if TYPE_CHECKING:
    from chordal_workers.attempt.context import AttemptContext

MOST_NOTED_BYTES = 1024 * 1024
_LEFT_OUT = "[left out]"


def facts_of(context: "AttemptContext") -> dict[str, Any]:
    """The detail of the attempt's `facts` event, with credentials masked.

    What a built-in step notes, such as its target, counts among Chordal's facts.
    """
    notes, own = _within_limit(context.facts or {}), _encodable(context.own_facts)
    if notes and not (context.plan_node.impl or "").startswith(BUILTIN_PREFIX):
        return {**SECRETS.mask_json(own), NOTES: SECRETS.mask_json(notes)}
    facts: dict[str, Any] = SECRETS.mask_json({**notes, **own})
    return facts


def _within_limit(notes: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the notes that do not fit. Refusing one would fail a step that may have had its effect."""
    kept, room = {}, MOST_NOTED_BYTES
    for name, note in notes.items():
        if (size := len(msgspec.json.encode({name: note}))) <= room:
            kept[name], room = note, room - size
    if left_out := [name[:100] for name in notes if name not in kept]:
        kept[_LEFT_OUT] = f"past the limit of {MOST_NOTED_BYTES:,} bytes: {', '.join(left_out[:20])}"
    return kept


def _encodable(fact: Any) -> Any:
    """Escapes what is not valid text, as a file's name need not be."""
    if isinstance(fact, dict):
        return {_encodable(name): _encodable(each) for name, each in fact.items()}
    if isinstance(fact, list | tuple):
        return [_encodable(each) for each in fact]
    return fact.encode(errors="backslashreplace").decode() if isinstance(fact, str) else fact
