"""Files in the store, by digest, and the key that tells a real reference from data of the same shape.

    blobs/files/ab/ab12...    a file's content, or a folder's listing
    file-key                  the key of references' MACs

A stored file never shares its inode with a path that a step can reach, since root ignores permissions.
"""

import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import compress
from typing import IO, TypeVar

from chordal_shared import identities
from chordal_shared.errors import Unavailable
from chordal_shared.files import places, streams
from chordal_shared.files.locations import is_url
from chordal_shared.files.reference import (
    LOST,
    NOT_MOVED,
    FileError,
    FileRef,
    Member,
    folder_ref,
    listing_of,
    member_ref,
    read_listing,
)
from chordal_shared.files.streams import Content
from chordal_shared.store.store import Missing, Store, blob_path

T = TypeVar("T")
FILES = "blobs/files"
KEY_PATH = "file-key"
_WORTH_A_LISTING = 500
"""An object store lists a thousand files for about the price of asking after one."""


class FileStore:
    """Each method raises `FileError`. Those that take a reference do not look at its MAC.

    A transfer that a remote store fails is tried again for `patience` seconds.
    """

    def __init__(self, store: Store, patience: float = 0.0) -> None:
        self.store, self._patience = store, 0.0 if store.is_local else patience
        self._key: bytes | None = None
        self._locks = [threading.Lock() for _ in range(64)]

    @property
    def key(self) -> bytes:
        """The first process to need it makes it."""
        if self._key is None:
            with self._moving("the key of files"):
                if not self._patiently(lambda: self.store.exists(KEY_PATH)):
                    self.store.create(KEY_PATH, secrets.token_hex(32).encode())
                self._key = self.store.read(KEY_PATH)
        return self._key

    def sign(self, ref: FileRef) -> FileRef:
        return ref.signed(self.key)

    def is_genuine(self, ref: FileRef) -> bool:
        return ref.is_signed_with(self.key)

    def put(self, path: str, name: str, *, folder: bool, owned: str | None = None) -> FileRef:
        """Stores a local file or folder durably. What is under `owned` will not be used again."""
        if not folder:
            digest, size = self._put_file(path, owned)
            return self.sign(FileRef("", name, size, digest, executable=places.is_executable(path)))
        with places.reading(path):
            members = places.read_folder(path, partial(self._put_file, owned=owned), waits=True)
        ref = folder_ref(name, members)
        with self._moving(f"the folder {name!r}"):
            self._patiently(lambda: self.store.write(file_path(ref.digest), listing_of(members)))
        return self.sign(ref)

    def refer_to(self, place: str, name: str, *, folder: bool) -> FileRef:
        """A reference to what lies outside the store. A folder's listing is kept, for comparisons."""
        if not folder:
            return self.sign(places.describe(place, name))
        ref = folder_ref(name, members := places.members(place), place)
        with suppress(Unavailable):
            self.store.write(file_path(ref.digest), listing_of(members))
        return self.sign(ref)

    def members(self, ref: FileRef) -> list[Member]:
        if ref.place is not None:
            members = places.members(ref.place)
            places.require_same(ref, folder_ref(ref.name, members).digest)
            return members
        with self._moving(f"the folder {ref.name!r}"):
            text = self._patiently(lambda: self.store.read(file_path(ref.digest)))
        _require_whole(ref, identities.digest(text))
        return read_listing(text)

    def paths_of(self, ref: FileRef) -> list[str]:
        """What the store must keep for it."""
        if ref.place is not None:
            return []
        members = self.members(ref) if ref.folder else []
        return [file_path(ref.digest), *(file_path(member.digest) for member in members if member.digest)]

    def open(self, ref: FileRef) -> IO[bytes]:
        """A stream of a file's content, which is not checked. The caller closes it."""
        if ref.place is not None:
            with places.reading(ref.place):
                return places.open_stream(ref.place)
        with self._moving(f"the file {ref.name!r}"):
            return self.store.open_stream(file_path(ref.digest))

    def verify(self, ref: FileRef) -> None:
        """Checks that it is still what its digest says. A stored one is read whole."""
        if ref.place is not None:
            places.check(ref)
        elif ref.folder:
            for member in self.members(ref):
                if member.digest:
                    self.verify(member_ref(ref, member))
        else:
            with self.open(ref) as stream, places.reading(file_path(ref.digest)):
                _require_whole(ref, streams.measure(stream).digest)

    def seems_whole(self, ref: FileRef) -> bool:
        """Whether the store has a file, which is no folder, at its full size. Raises `Unavailable`."""
        return self.store.size(file_path(ref.digest)) == ref.size

    def spoiled(self, refs: Sequence[FileRef]) -> set[FileRef]:
        """Those that have gone from the store, or lie outside it and are not what they were.

        A stored file is not read, and at most its size is compared. Its content is checked on use.
        """
        store, is_remote = self.store, any(map(self.is_remote, refs))
        is_listed = not store.is_local and sum(ref.place is None for ref in refs) >= _WORTH_A_LISTING
        exists = set(store.list(FILES)).__contains__ if is_listed else store.exists

        def is_spoiled(ref: FileRef) -> bool:
            try:
                if ref.place is not None:
                    self.verify(ref)
                elif not (ref.folder or is_listed):
                    return not self.seems_whole(ref)
                return not all(map(exists, self.paths_of(ref)))
            except FileError:
                return True

        return set(compress(refs, streams.for_each(is_spoiled, refs, waits=is_remote)))

    def copy_to(self, ref: FileRef, target: str, fetch: Callable[[FileRef, str], None] | None = None) -> None:
        """Makes a checked copy at a new local path. After an error, the caller removes what is there.

        `fetch` stands in for this method for each file of a folder.
        """
        if ref.folder and (fetch or ref.place is None):
            each, members = fetch or self.copy_to, self.members(ref)
            with places.reading(ref.name):
                places.build_folder(
                    target, members, lambda one, to: each(member_ref(ref, one), to), self.is_remote(ref)
                )
        elif ref.place is not None:
            places.copy(ref, target)
        else:
            with self._moving(f"the file {ref.name!r}"):
                found = self._patiently(lambda: self.store.get_file(file_path(ref.digest), target))
            _require_whole(ref, found.digest)
            if ref.executable:
                places.make_executable(target)

    def is_remote(self, ref: FileRef) -> bool:
        return not self.store.is_local if ref.place is None else is_url(ref.place)

    def _put_file(self, path: str, owned: str | None) -> Content:
        with places.reading(path):
            inode = os.stat(path).st_ino
        # A result may name one file twice, and storing it sets its times.
        with self._locks[inode % len(self._locks)]:
            return self._put_alone(path, owned)

    def _put_alone(self, path: str, owned: str | None) -> Content:
        with places.reading(path):
            places.require_file(path, found := os.stat(path))
            content = streams.measure_file(path)
        with self._moving(f"the file {os.path.basename(path)!r}"):
            # The folder that a lost volume leaves behind would take the file, and lose it.
            if self.store.is_local and self.key and not self.store.exists(KEY_PATH):
                raise Unavailable(f"{KEY_PATH} has gone from the store, which may not be mounted")
            is_unchanged = partial(places.require_unchanged, path, found)
            may_move = owned is not None and is_only_under(owned, path, found)
            stored = file_path(content.digest)
            self._patiently(lambda: self.store.put_file(stored, path, is_unchanged, move=may_move))
        return content

    def _patiently(self, action: Callable[[], T]) -> T:
        deadline = None
        while True:
            try:
                return action()
            except Unavailable as error:
                deadline = deadline or time.monotonic() + self._patience
                if isinstance(error, Missing) or (left := deadline - time.monotonic()) <= 0:
                    raise
                time.sleep(min(left, self._patience / 20))

    @contextmanager
    def _moving(self, what: str) -> Iterator[None]:
        try:
            yield
        except Missing as error:
            raise FileError(f"{what} has gone: {error.message}", code=LOST) from None
        except Unavailable as error:
            raise FileError(f"{what}: {error.message}", code=NOT_MOVED) from None


def file_path(digest: str) -> str:
    return FILES + blob_path(digest).removeprefix("blobs")


def is_only_under(folder: str, path: str, found: os.stat_result) -> bool:
    """Whether the file has no name outside the folder, whose own path must be a real one."""
    with suppress(OSError):
        return found.st_nlink == 1 and os.path.realpath(path).startswith(folder + "/")
    return False


def _require_whole(ref: FileRef, digest: str) -> None:
    if digest != ref.digest:
        raise FileError(
            f"the {ref.kind} {ref.name!r} is damaged in the store: {file_path(ref.digest)} hashes to "
            f"{digest}",
            code=LOST,
        )
