"""Finds the files that an ended run's steps named, so that a result is not taken over once they change."""

import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from msgspec.structs import replace

from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import resolve_inputs
from chordal.rules.transaction import Transaction
from chordal_shared.cache import files
from chordal_shared.cache.keys import texts_of
from chordal_shared.errors import Fault
from chordal_shared.model.operation_id import stable_id
from chordal_shared.model.prior_results import NamedFile, PriorResult
from chordal_shared.model.records import Operation

_LOG_PRECISION = 0.001


def clock_skew(ledger_time: Callable[[], float]) -> float:
    """How far this host's clock is ahead of the ledger's. Zero unless one round trip proves a difference."""
    before = time.time()
    now = ledger_time()
    return min(max(0.0, before - now), time.time() - now)


class NamedFiles:
    """The files as this process sees them. All times here are on the ledger's clock; see `clock_skew`."""

    def __init__(self, run_id: str, ended: Transaction, skew: float) -> None:
        self._run_id = run_id
        self._tx, self._skew = ended, skew
        self._changed_at = cache(self._read_time)
        self._in_nodes: dict[int, list[str]] = {}
        self._in_large_values: dict[int, tuple[Any, list[str]]] = {}

    def forget_stale(
        self,
        priors: dict[str, PriorResult],
        steps: list[tuple[OperationRef, Operation]],
        ended_at: Mapping[str, float],
    ) -> None:
        """Drops each result with a file that has changed since the last step to name that file ended."""
        named = {ref.id: set(self._named_by(ref, op)) for ref, op in steps}
        last_use: dict[str, float] = {}
        for operation, paths in named.items():
            for path in paths:
                last_use[path] = max(last_use.get(path, 0.0), ended_at.get(operation, 0.0) + _LOG_PRECISION)
        for ref, op in steps:
            prior = priors.get(name := stable_id(ref.id))
            # The cache checks its own, by content.
            if prior and prior.successes and named[ref.id] and not ref.node.cache:
                results = prior.successes
                if op.reused is None:
                    results = tuple(result for result in results if result.run == self._run_id)
                used = tuple(NamedFile(path, last_use[path]) for path in sorted(named[ref.id]))
                priors[name] = replace(prior, successes=results, files=used)
        for name, prior in priors.items():
            stale = (file for file in prior.files if (self._changed_at(file.path) or 0.0) > file.last_used)
            if changed := next(stale, None):
                priors[name] = replace(prior, successes=(), files=(), changed=changed)

    def _named_by(self, ref: OperationRef, op: Operation) -> Iterator[str]:
        tx, node, graph = self._tx, ref.node, ref.scope.graph_index.graph
        values = [tx.value(stored) for stored in (op.outputs or {}).values()]
        if id(node) not in self._in_nodes:
            uris = [graph.artifacts[name].uri for name, _ in node.artifacts]
            self._in_nodes[id(node)] = self._files_in([*texts_of(node, graph), *uris])
        yield from self._in_nodes[id(node)]
        with suppress(Fault):
            values += resolve_inputs(tx, ref, op).values()
        for value in values:
            yield from self._files_in(value)

    def _files_in(self, value: Any) -> list[str]:
        """The files that a value names. A large one that a loop hands to every item is searched once."""
        if id(value) in self._in_large_values:
            return self._in_large_values[id(value)][1]
        texts = list(files.texts_in(value))
        found = [text for text in texts if self._changed_at(text) is not None]
        if len(texts) > 100:
            self._in_large_values[id(value)] = value, found
        return found

    def _read_time(self, path: str) -> float | None:
        found = files.status_of(path)
        return found.st_ctime - self._skew if found and stat.S_ISREG(found.st_mode) else None
