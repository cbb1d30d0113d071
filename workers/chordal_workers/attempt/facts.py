"""Gathers what an attempt leaves for the evidence: Chordal's own facts, and the step's notes."""

from typing import TYPE_CHECKING, Any

from chordal_workers.attempt.redaction import SECRETS

if TYPE_CHECKING:
    from chordal_workers.attempt.context import AttemptContext


def facts_of(context: "AttemptContext") -> dict[str, Any]:
    """The detail of the attempt's `facts` event, with credentials masked."""
    facts: dict[str, Any] = SECRETS.mask_json({**(context.facts or {}), **context.own_facts})
    return facts
