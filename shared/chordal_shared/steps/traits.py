"""What the fleet is told of a step: how its work is to be offered, and which version of it this is."""

import hashlib
import inspect
from typing import Any

from chordal_shared.model.requests import Traits
from chordal_shared.resources import request_of
from chordal_shared.steps.definition import Step


def traits_of(step: Step[..., Any]) -> Traits:
    return Traits(
        overlaps=step.overlaps,
        request=request_of(step.call_options.get("cpus"), step.call_options.get("memory")),
        is_idempotent=not step.is_never_idempotent,
        is_recoverable=step.is_recoverable,
    )


def version_of(step: Step[..., Any]) -> str:
    """Tells apart the copies of a step that may not fit the same nodes.

    The same source file can give other parameters, since their types may come from elsewhere.
    """
    parts: list[object] = [step.code_digest]
    try:
        signature = inspect.signature(step.function)
    except (TypeError, ValueError):
        signature = inspect.Signature()
    for parameter in signature.parameters.values():
        hint = parameter.annotation
        hint = getattr(step.function, "__globals__", {}).get(hint, hint) if isinstance(hint, str) else hint
        fields = [*getattr(hint, "__annotations__", ())]
        parts += parameter.name, parameter.default is parameter.empty, getattr(hint, "__name__", ""), fields
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
