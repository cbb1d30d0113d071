"""What each step's code says about how it is to be run: whether it overlaps, and what it requests."""

import time
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from chordal_shared.errors import ChordalError
from chordal_shared.ledger import steps
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write
from chordal_shared.model.plan import Node
from chordal_shared.model.requests import NO_REQUEST, Request, Traits

if TYPE_CHECKING:
    from chordal_shared.steps.registry import AnyStep, Registry

_MOST_STEPS = 20_000


class _Known(msgspec.Struct, gc=False):
    traits: Traits | None = None
    step: "AnyStep | None" = None
    stale_at: float = 0.0


class StepTraits:
    """A slot reads them from its own copy of a step. Other processes go by what workers have said."""

    def __init__(self, ledger: Ledger) -> None:
        self.registry: Registry | None = None
        self._ledger = ledger
        self._known = lru_cache(_MOST_STEPS)(lambda name: _Known())
        self._unshared: dict[str, Traits] = {}

    def of(self, node: Node) -> Traits | None:
        """The traits of the node's step, or None if no worker has had it yet."""
        known = self._known(name := node.impl or "")
        if known.step is None and (now := time.monotonic()) > known.stale_at:
            self._look_up(name, known, now)
        traits = known.traits
        if traits is not None and traits.overlaps and _is_at_most_once(node, traits, known.step):
            return replace(traits, overlaps=False)
        return traits

    def share(self, write: Write) -> None:
        """Tells the fleet of steps that this process has met, since a worker loads some only when needed."""
        while self._unshared:
            steps.describe(write, *self._unshared.popitem())

    def _look_up(self, name: str, known: _Known, now: float) -> None:
        with suppress(ChordalError):
            known.step = self.registry.get(name) if self.registry else None
        if known.step:
            from chordal_shared.steps.traits import traits_of

            known.traits = self._unshared[name] = traits_of(known.step)
        else:
            known.traits = steps.traits(self._ledger, name)
            known.stale_at = now + (1.0 if known.traits else 0.02)


def request_of_node(traits: Traits | None, node: Node) -> Request:
    """What the node requests, laid over what its step's code does."""
    of_code = traits.request if traits else NO_REQUEST
    return Request(node.millicpus, node.memory).over(of_code) if node.millicpus or node.memory else of_code


def describe_steps(ledger: Ledger, registry: "Registry") -> None:
    """Tells the fleet of the steps that a worker starts with."""
    from chordal_shared.steps.traits import traits_of

    write = ledger.write()
    write.allow_when_full()
    for step in registry.loaded():
        steps.describe(write, step.name, traits_of(step))
        steps.note_code(write, step.name, step.code_digest)
    ledger.apply_anyway(write)


def _is_at_most_once(node: Node, traits: Traits, step: "AnyStep | None") -> bool:
    """A process has one such intent open at a time, so these steps do not overlap each other."""
    if step is None:
        return not (traits.is_recoverable or (traits.is_idempotent and node.idempotent))
    try:
        return step.contract_for(node.config).under(node).guarantee == "at-most-once"
    except Exception:  # The claim meets the same error, and reports it.
        return True
