"""The local side of files, for one attempt or one client: its folder, and the files that it has opened."""

import dataclasses
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import Any

import msgspec

from chordal_shared.files import places, streams
from chordal_shared.files.locations import is_url
from chordal_shared.files.reference import (
    INPUT_WRITTEN,
    MARK,
    NO_STORE,
    NOT_MOVED,
    ONLY_A_PATH,
    FileError,
    FileRef,
    refs_in,
    replace_refs,
)
from chordal_shared.files.scratch import is_in_scratch, scratch_folder
from chordal_shared.files.value import OPENER, from_reference, is_only_named
from chordal_shared.store.file_cache import LARGE, FileCache
from chordal_shared.store.files import FileStore, is_only_under

_MOST_AHEAD = 64


class Workspace:
    """Makes nothing until it is used. Its methods block, and raise `FileError`. Threads may share it."""

    was_asked_for_a_place = False

    def __init__(self, open_store: Callable[[], FileStore | None], cache: FileCache | None = None) -> None:
        self._open_store, self._cache = open_store, cache
        self._store: FileStore | None = None
        self._scratch: Any = None
        self._root, self._folder = "", ""
        self._paths: dict[FileRef, str] = {}
        self._locks: dict[FileRef | None, threading.Lock] = {None: threading.Lock()}
        self._numbers = itertools.count()
        self._expected: dict[FileRef, None] = {}
        self._lent: list[tuple[FileRef, int]] = []

    @property
    def store(self) -> FileStore:
        if self._store is None:
            self._store = self._open_store()
        if self._store is None:
            raise FileError(
                "files need a store, and this fleet has none; set CHORDAL_STORE to a folder or a bucket that "
                "all its workers share",
                code=NO_STORE,
            )
        return self._store

    @property
    def folder(self) -> str:
        """An empty folder at first, which lasts until `close`."""
        if not self._folder:
            path = os.path.join(self._scratch_root(), "folder")
            with _writing("the attempt's folder"), suppress(FileExistsError):
                os.mkdir(path)
            self._folder = path
        return self._folder

    @contextmanager
    def active(self) -> Iterator[None]:
        """The files that are read from JSON in the block are opened here."""
        token = OPENER.set(self)
        try:
            yield
        finally:
            OPENER.reset(token)

    def is_genuine(self, ref: FileRef) -> bool:
        if self._store is None:
            self._store = self._open_store()
        return self._store is not None and self._store.is_genuine(ref)

    def restore(self, value: Any) -> Any:
        """The value with a `File` or a `Folder` for each real reference. Models are changed in place."""
        with self.active():
            return _restored(value)

    def path_of(self, ref: FileRef) -> str:
        """Where it can be read. A file that lies on this host is checked, and any other is fetched."""
        if ref not in self._paths and ref in self._expected:
            self._read_ahead(ref)
        return self._opened(ref)

    def expect(self, value: Any) -> None:
        """Notes the files of a JSON value. Small remote ones are fetched ahead, once a few have been used."""
        small = [ref for ref in refs_in(value) if ref.size <= LARGE and not ref.folder]
        if len(small) > 2:
            self._expected = {
                ref: None for ref in small if self.is_genuine(ref) and self.store.is_remote(ref)
            }

    def copy_to(self, ref: FileRef, target: str) -> None:
        self.store.copy_to(ref, target)

    def fetch_all(self, value: Any) -> None:
        """Opens every file of a JSON value, several at a time."""
        refs = [ref for ref in dict.fromkeys(refs_in(value)) if self.is_genuine(ref)]
        streams.for_each(self._opened, refs, waits=any(self.store.is_remote(ref) for ref in refs))

    def _check_opened(self) -> None:
        """Raises if what has been read may not have been what its digest says."""
        for ref, descriptor in self._lent:
            if self._cache and self._cache.was_written(ref, descriptor):
                raise FileError(
                    f"this step, or another on its host, wrote to the input {ref.name!r}. The stored file is "
                    "unharmed. To change an input, copy it into ctx.folder",
                    code=INPUT_WRITTEN,
                )
        for ref in list(self._paths):
            # A step may move its input away when it has dealt with it.
            if ref.digest and ref.place and not is_url(ref.place) and os.path.exists(ref.place):
                places.check(ref)

    def settle(self, value: Any, *, is_last: bool = False) -> Any:
        """The JSON value with a real reference for each file that had only been named.

        A file in a temporary folder of Chordal's goes into the store. With `is_last`, nothing will use
        `folder` again, so its files need not be copied.
        """
        named = [ref for ref in dict.fromkeys(refs_in(value)) if is_only_named(ref)]
        if not named:
            return value
        _ = self.store.key
        owned = self._folder if is_last and self._folder else None
        waits = any(is_url(ref.place or "") or is_in_scratch(ref.place or "") for ref in named)
        settled = streams.for_each(lambda ref: self._settled(ref, owned), named, waits=waits)
        found = dict(zip(named, settled, strict=True))
        if owned:
            for ref, stored in found.items():
                self._keep_near(stored, ref.place or "", owned)
        return replace_refs(value, lambda ref: found.get(ref, ref).to_json())

    def keep_outputs(self, texts: dict[str, bytes], result: Any = None) -> dict[str, bytes]:
        """Checks the files that a step has read, and settles its outputs: the JSON texts of `result`."""
        self._check_opened()
        values = {name: msgspec.json.decode(text) for name, text in texts.items() if MARK in text}
        settled = self.settle(list(values.values()), is_last=True)
        texts = texts | dict(zip(values, map(msgspec.json.encode, settled), strict=True))
        if self._folder and any(os.fsencode(f'"{self._folder}/') in text for text in texts.values()):
            self._refuse_paths(result)
        return texts

    def _refuse_paths(self, result: Any) -> None:
        """Text may only mention a file in `folder`, but a `Path` is meant to be opened."""
        for path in _paths_in(result):
            if str(path).startswith(self._folder + "/"):
                raise FileError(
                    f"the step returned the path of {path.name!r} in ctx.folder, which is removed when the "
                    "step ends. To keep the file, return File(path), and annotate it as File",
                    code=ONLY_A_PATH,
                )

    def close(self) -> None:
        while self._lent:
            os.close(self._lent.pop()[1])
        if self._scratch is not None:
            self._scratch.cleanup()
        self._scratch, self._root, self._folder, self._paths = None, "", "", {}

    def _settled(self, ref: FileRef, owned: str | None) -> FileRef:
        place = ref.place or ""
        if is_in_scratch(place):
            return self.store.put(place, ref.name, folder=ref.folder, owned=owned)
        return self.store.refer_to(place, ref.name, folder=ref.folder)

    def _keep_near(self, ref: FileRef, path: str, owned: str) -> None:
        """Saves the next step on this host a fetch. A file that moved into the store has a second name."""
        if self._cache and ref.place is None and not ref.folder and self._is_worth_caching(ref):
            with suppress(OSError):
                if is_only_under(owned, path, os.stat(path)):
                    self._cache.take(ref, path)

    def _opened(self, ref: FileRef) -> str:
        with self._locks.setdefault(ref, threading.Lock()):
            if ref not in self._paths:
                self._paths[ref] = self._open(ref)
                self._expected.pop(ref, None)
        return self._paths[ref]

    def _read_ahead(self, ref: FileRef) -> None:
        """Fetches as many further files as have been used, so that at most half are fetched in vain."""

        def try_opening(each: FileRef) -> None:
            with suppress(FileError):  # It is raised if the file is used.
                self._opened(each)

        ahead = list(self._expected)[: min(len(self._paths), _MOST_AHEAD)]
        if ahead:
            streams.for_each(try_opening, [ref, *ahead], waits=True)

    def _open(self, ref: FileRef) -> str:
        if not ref.digest:
            ref = places.describe(ref.place or "", ref.name, folder=ref.folder)
        if ref.place is not None and not is_url(ref.place):
            places.check(ref)
            if os.path.basename(ref.place) == ref.name:
                return ref.place
        with _writing(f"the {ref.kind} {ref.name!r}"):
            os.mkdir(parent := os.path.join(self._scratch_root(), str(next(self._numbers))))
            target = os.path.join(parent, ref.name)
            if ref.place is not None and not is_url(ref.place):
                os.symlink(ref.place, target)
            elif ref.folder:
                self.store.copy_to(ref, target, self._fetch)
            else:
                self._fetch(ref, target)
        return target

    def _fetch(self, ref: FileRef, target: str) -> None:
        if self._cache is None or not self._is_worth_caching(ref):
            self.store.copy_to(ref, target)
            return
        self._cache.fetch(ref, target, self.store.copy_to)
        if ref.size > LARGE:
            self._lent.append((ref, os.open(target, os.O_RDONLY)))

    def _is_worth_caching(self, ref: FileRef) -> bool:
        """A small file at a URL is fetched each time, which also shows whether it has changed."""
        return ref.size > LARGE or (ref.place is None and self.store.is_remote(ref))

    def _scratch_root(self) -> str:
        with self._locks[None], _writing("a temporary folder"):
            if self._scratch is None:
                self._scratch = scratch_folder()
                self._root = os.path.realpath(self._scratch.name)
        return self._root


@contextmanager
def _writing(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"{what} cannot be made on this host: {error}", code=NOT_MOVED) from None


def _paths_in(value: Any) -> Iterator[PurePath]:
    if isinstance(value, PurePath):
        yield value
    elif dataclasses.is_dataclass(value) or hasattr(type(value), "model_dump"):
        yield from _paths_in(getattr(value, "__dict__", None))
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(part)


def _restored(value: Any) -> Any:
    if type(value) is dict:
        return from_reference(value) or {key: _restored(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_restored, value))
    if dataclasses.is_dataclass(value) or hasattr(type(value), "model_dump"):
        fields = getattr(value, "__dict__", None)
        if type(fields) is dict:
            fields.update(_restored(dict(fields)))
    return value
