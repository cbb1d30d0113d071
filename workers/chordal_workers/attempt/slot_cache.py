"""Answers the rules' questions about the cache, for the steps that a slot could run itself."""

import logging
import time
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from chordal.engine.dispatch.local_queues import shared_queue
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.workers import live_workers
from chordal_shared.model.cache_hits import CacheHit
from chordal_shared.model.plan import Graph, Node
from chordal_shared.policy import Policy, check_node, load_policy
from chordal_shared.steps.registry import Registry

if TYPE_CHECKING:
    from chordal_shared.store.files import FileStore

log = logging.getLogger("chordal.worker")

_MOST_SLOTS = 4
"""A fleet with more slots may read a remote store sooner than one slot's threads do."""
_PATIENCE, _REST = 2.0, 60.0
"""A store that fails, or takes so many seconds over some items, is left to attempts for a while."""


class SlotCache:
    """A `CacheFinder`. `queues` are those that the slot serves, and none stands for all."""

    def __init__(self, ledger: Ledger, registry: Registry, queues: Sequence[str]) -> None:
        self._ledger, self._registry, self._queues = ledger, registry, set(map(shared_queue, queues))
        self._rests_until = 0.0

    @cached_property
    def _policy(self) -> Policy:
        return load_policy(self._ledger.settings)

    @cached_property
    def _stored(self) -> "FileStore | None":
        from chordal_shared.store.files import FileStore
        from chordal_shared.store.store import Store

        url = self._ledger.settings.store
        return FileStore(Store(url)) if url else None

    def code_digest(self, node: Node, graph: Graph) -> str | None:
        from chordal_shared.cache.cache import why_never_cached

        try:
            if (self._queues and node.queue not in self._queues) or not self._is_worth_asking():
                return None
            step = self._registry.get(node.impl or "")
            if step is None or check_node(node, graph, self._policy):
                return None
            return (
                None
                if why_never_cached(node, step.contract_for(node.config).under(node))
                else step.code_digest
            )
        except Exception:  # The step's claim meets the same error, and reports it.
            return None

    def find(self, node: Node, graph: Graph, inputs: Sequence[dict[str, Any]]) -> list[CacheHit | None]:
        from chordal_shared.cache import bulk, files, keys

        started = time.monotonic()
        hits: list[CacheHit | None] = [None] * len(inputs)
        if not inputs or self._stored is None or started < self._rests_until:
            return hits
        try:
            code = keys.code_key(self._registry, node.impl or "")
            hits = bulk.find_all(self._stored, keys.KeyMaker(node, graph, code, quickly=True), inputs)
        except (files.TooSlow, keys.CodeChanged):
            pass
        except Exception as error:  # Each filesystem raises errors of its own.
            log.info("the cache could not be read for the items of %r: %s", node.id, error)
            self._rests_until = started + _REST
        if time.monotonic() > started + _PATIENCE:
            self._rests_until = started + _REST
        return hits

    def _is_worth_asking(self) -> bool:
        if self._stored is None or time.monotonic() < self._rests_until:
            return False
        return (
            self._stored.store.is_local or sum(one.slots for one in live_workers(self._ledger)) <= _MOST_SLOTS
        )
