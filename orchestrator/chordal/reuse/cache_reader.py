"""Looks in the cache as a worker would, with this process's copy of the steps and its environment."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from chordal.engine.engine import Engine
from chordal_shared.cache.cache import Cache, CacheLookup
from chordal_shared.cache.keys import code_key
from chordal_shared.model.attempt import Invocation
from chordal_shared.settings import Settings
from chordal_shared.steps.registry import load_steps
from chordal_shared.store.store import Store


class CacheReader:
    """`connect` is called only if the settings name no store, so that a dry run may need no Redis."""

    def __init__(self, settings: Settings, steps: Sequence[str], connect: Callable[[], Engine]) -> None:
        self._registry = load_steps([steps] if isinstance(steps, str) else steps, settings)
        self._store = cache(lambda: Store(settings.store) if settings.store else connect().store.open())

    def look_up(self, invocation: Invocation) -> CacheLookup:
        step = self._registry.get(invocation.node.impl or "")
        if step is None:
            return CacheLookup("its code is not known here; give --steps to find out")
        invocation.contract = step.contract_for(invocation.node.config).under(invocation.node)
        return Cache(self._store()).look_up(invocation, partial(code_key, self._registry, step.name))
