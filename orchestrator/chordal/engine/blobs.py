"""Values too large for a record: beside the run in Redis, or in the fleet's store."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from operator import itemgetter
from typing import Any, TypeVar

from cachetools import LRUCache

from chordal_shared import identities
from chordal_shared.errors import ChordalError, Fault, Unavailable
from chordal_shared.ledger import blobs
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.store.fleet import FleetStore
from chordal_shared.store.store import Corrupt, Missing

T = TypeVar("T")

STORE_ABOVE = 256 * 1024
_LEASES_TO_READ = 2
_LEASES_TO_WRITE = 20
"""For how long one value may fail in a store that otherwise answers, before that is taken to be for good."""
_REMEMBERED_BYTES = 32 * 1024 * 1024
_LEAST_WEIGHT, _MOST_WEIGHT = _REMEMBERED_BYTES // 256, _REMEMBERED_BYTES * 2 // 5
"""What one value counts for: at most 256 are remembered, and two of any size fit."""


class Lost(ChordalError):
    """Something that a run has stored is missing or damaged, and waiting will not bring it back.

    It is no `Fault`, since rules take a fault to recur in every process, and another may remember the value.
    """

    code = "CH-4165"


class Blobs:
    """Stores and reads the large values of runs, and remembers the latest that it has decoded."""

    def __init__(self, ledger: Ledger, store: FleetStore) -> None:
        self._ledger, self._store = ledger, store
        self._remembered: LRUCache[tuple[str, str], tuple[Any, int]] = LRUCache(
            _REMEMBERED_BYTES, itemgetter(1)
        )
        self._lock = threading.Lock()
        self._bytes_read = 0
        self._failing_since: dict[str, float] = {}

    def put(self, run_id: str, text: bytes) -> str:
        """Stores a value. Raises `Fault` if nothing can take it, or `Unavailable` if the store may."""
        limit = self._ledger.settings.max_value_bytes
        if len(text) > limit:
            return self._put_in_store(text, limit)
        if len(text) > STORE_ABOVE:
            with suppress(Unavailable):
                if store := self._store.reopen():
                    return store.put_blob(text)
        blobs.put(self._ledger, run_id, digest := identities.digest(text), text)
        return digest

    def get(self, run_id: str, digest: str) -> bytes:
        text = blobs.get(self._ledger, run_id, digest)
        if text is None:
            store = self._store.open()
            if store is None:
                raise Missing(f"value {digest} of run {run_id!r} is not in Redis, and there is no store")
            text = store.get_blob(digest)
        elif (found := identities.digest(text)) != digest:
            raise Corrupt(f"value {digest} of run {run_id!r} is damaged in Redis: it hashes to {found}")
        self._bytes_read += len(text)
        return text

    def require(self, run_id: str, digest: str) -> bytes:
        """As `get`, but a failure of the value itself is `Lost`. One of Redis or the store may pass."""
        with suppress(Unavailable):
            return self.get(run_id, digest)
        self._store.reopen()  # A volume that is not mounted lacks every file.
        try:
            text = self.get(run_id, digest)
        except Unavailable as error:
            self._store.reopen()
            if isinstance(error, Missing | Corrupt) or self._has_lasted(digest, _LEASES_TO_READ):
                raise Lost(f"a stored value cannot be read: {error.message}") from None
            raise
        self._failing_since.pop(digest, None)
        return text

    def remember(self, run_id: str, key: str, compute: Callable[[], T]) -> T:
        """Keeps a large value decoded, so that each iteration of a loop need not read it again."""
        with self._lock:
            found = self._remembered.get((run_id, key))
        if found is None:
            found = compute(), min(max(self._bytes_read, _LEAST_WEIGHT), _MOST_WEIGHT)
            with self._lock:
                self._remembered[run_id, key], self._bytes_read = found, 0
        value: T = found[0]
        return value

    def _put_in_store(self, text: bytes, limit: int) -> str:
        problem = "the fleet has no CHORDAL_STORE"
        if store := self._store.reopen():
            try:
                digest = store.put_blob(text)
                self._failing_since.pop(digest, None)
                return digest
            except Unavailable as error:
                if not self._has_lasted(identities.digest(text), _LEASES_TO_WRITE):
                    raise
                problem = error.message
        raise Fault(
            "CH-4105", f"a value of {len(text):,} bytes is past Redis's limit of {limit:,}, and {problem}"
        )

    def _has_lasted(self, digest: str, leases: int) -> bool:
        now = time.monotonic()
        return now - self._failing_since.setdefault(digest, now) > leases * self._ledger.settings.lease
