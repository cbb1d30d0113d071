"""Imports in a worker's main process what each of its forked slots would otherwise import for itself."""

from contextlib import suppress
from importlib import import_module

from chordal_shared.errors import ChordalError
from chordal_shared.steps.builtin_calls import BuiltinCall
from chordal_shared.steps.definition import Step
from chordal_shared.steps.registry import Registry
from chordal_shared.steps.signature import Signature


def preload_for(registry: Registry) -> None:
    """Loads what its steps are known to need. A slot reports any error, when it meets the step."""
    import_module("chordal_workers.attempt.caching")
    called = {step.name for step in Step.defined if isinstance(step, BuiltinCall)}
    for name in {*called, *registry.allowed_by_name()}:
        with suppress(ChordalError):
            if (step := registry.get(name)) and step.preload:
                step.preload()
    if any(map(_needs_pydantic, registry.loaded())):
        from chordal_shared.steps.conversion import Conversion

        Conversion(list[int], {})  # Pydantic loads most of itself on first use.


def _needs_pydantic(step: "Step[..., object]") -> bool:
    try:
        return Signature(step.function).needs_pydantic
    except (TypeError, ValueError):
        return False
