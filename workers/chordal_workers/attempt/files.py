"""The store and the cache of files, which the attempts of a process share."""

import hashlib

from chordal_shared.settings import Settings
from chordal_shared.sizes import parse_size
from chordal_shared.steps.workspace import Workspace
from chordal_shared.store.file_cache import FileCache
from chordal_shared.store.files import FileStore
from chordal_shared.store.store import Store

_LEASES_OF_PATIENCE = 4


class WorkerFiles:
    def __init__(self, settings: Settings) -> None:
        self._store = (
            FileStore(Store(settings.store), _LEASES_OF_PATIENCE * settings.lease) if settings.store else None
        )
        self._cache = cache_of(settings)

    def new_workspace(self) -> Workspace:
        return Workspace(lambda: self._store, self._cache)


def cache_of(settings: Settings) -> FileCache:
    name = hashlib.sha256(ascii(settings.store).encode()).hexdigest()[:12]
    return FileCache(name, parse_size(settings.file_cache) or 0)
