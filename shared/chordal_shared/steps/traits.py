"""What the fleet is told of a step, so that its work is offered in the right way."""

from typing import Any

from chordal_shared.model.requests import Traits
from chordal_shared.steps.definition import Step


def traits_of(step: Step[..., Any]) -> Traits:
    return Traits(
        overlaps=step.overlaps,
        is_idempotent=not step.is_never_idempotent,
        is_recoverable=step.probe_function is not None,
    )
