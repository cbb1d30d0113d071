"""Looks in the cache as a worker would, with this process's copy of the steps and its environment."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from chordal_shared.cache.cache import Cache, Lookup
from chordal_shared.model.attempt import Call
from chordal_shared.steps.registry import load_steps
from chordal_shared.store.store import Store

if TYPE_CHECKING:
    from chordal.client.client import Client


class CacheReader:
    def __init__(self, client: "Client", steps: Sequence[str]) -> None:
        self._client = client
        self._registry = load_steps([steps] if isinstance(steps, str) else steps, client.settings)

    @cached_property
    def _cache(self) -> Cache:
        url = self._client.settings.store
        return Cache(Store(url) if url else self._client.engine.store.open())

    def look_up(self, call: Call) -> Lookup:
        step = self._registry.get(call.node.impl or "")
        if step is None:
            return Lookup("its code is not known here; give --steps to find out")
        call.contract = step.contract_for(call.node.config).under(call.node)
        return self._cache.look_up(call, partial(self._registry.code_key, step.name))
