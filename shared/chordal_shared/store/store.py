"""Files by path and blobs by digest. What a write has returned from is whole and durable."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING, BinaryIO

from chordal_shared import identities
from chordal_shared.errors import ChordalError, Refused, Unavailable
from chordal_shared.files.streams import Content
from chordal_shared.settings import mask_url
from chordal_shared.store.folder import PARTIAL, Folder
from chordal_shared.store.uploads import Upload

if TYPE_CHECKING:
    from chordal_shared.store.remote import Remote

_DIGEST = re.compile(r"sha256:([0-9a-f]{64})")
_NO_NAMES = frozenset(("", ".", ".."))
_PARTIAL = re.compile(re.escape(PARTIAL) + "[a-z0-9_]+")


class Missing(Unavailable):
    """The store answered, and does not have the file."""

    code = "CH-1011"


class Corrupt(Unavailable):
    """A blob's content does not match its digest."""

    code = "CH-1012"


class Store:
    """A folder or an fsspec URL. Paths are relative to it, with `/` between their parts.

    Making one touches nothing. Every failure of the storage itself is an `Unavailable`.
    `before_change` is called just before a file appears or is deleted, and may raise to prevent that.
    """

    def __init__(self, url: str, before_change: Callable[[], None] = lambda: None) -> None:
        self.url, self._before_change = str(url), before_change
        self._backend = _backend(self.url)

    def __repr__(self) -> str:
        return f"Store({mask_url(self.url)!r})"

    @property
    def is_local(self) -> bool:
        return isinstance(self._backend, Folder)

    def put_blob(self, data: bytes) -> str:
        # Writing again repairs a damaged copy, and makes the blob young in the eyes of clean-up.
        digest = identities.digest(data)
        self.write(blob_path(digest), data)
        return digest

    def get_blob(self, digest: str) -> bytes:
        data = self.read(blob_path(digest))
        if (found := identities.digest(data)) != digest:
            raise Corrupt(f"blob {digest} in the store {mask_url(self.url)} is damaged: it hashes to {found}")
        return data

    def write_unsynced(self, path: str, data: bytes) -> None:
        """For what is checked when it is read, and can be made again. A power cut may lose or damage it."""
        self._before_change()
        with self._doing("write", path):
            self._backend.write_unsynced(path, data)

    def write(self, path: str, data: bytes) -> None:
        with self.open_write(path) as file:
            file.write(data)

    def create(self, path: str, data: bytes) -> bool:
        """Write unless the file exists, and say which. In a folder or an object store, one racer wins."""
        self._before_change()
        with self._doing("create", path), suppress(FileExistsError):
            with self._backend.open_write(path, replace=False) as file:
                file.write(data)
            return True
        return False

    @contextmanager
    def open_write(self, path: str, *, replace: bool = True) -> Iterator[BinaryIO]:
        """A file that takes `path`'s place when the block ends. If the block raises, nothing changes."""
        callers_error = None
        with (
            self._doing("write", path),
            suppress(_Abandoned),
            self._backend.open_write(path, replace=replace) as file,
        ):
            try:
                yield file
                self._before_change()
            except OSError:
                raise
            except Exception as error:
                callers_error = error
                raise _Abandoned from None
        if callers_error is not None:
            raise callers_error

    def read(self, path: str) -> bytes:
        with self._doing("read", path), self._backend.open_read(path) as file:
            return file.read()

    def read_start(self, path: str, size: int) -> bytes | None:
        """Up to `size` bytes of a file, in one request. None if there is no such file."""
        _require_inside(path)
        try:
            return self._backend.read_start(path, size)
        except FileNotFoundError:
            return None
        except self._backend.failures as error:
            raise self._explain("read", path, error) from None

    def open_read(self, path: str) -> BinaryIO:
        """A seekable file, which the caller closes."""
        with self._doing("read", path):
            return self._backend.open_read(path)

    def put_file(self, path: str, source: str, check: Callable[[], None], *, move: bool = False) -> None:
        """Writes a local file's content. `check` may raise, once it has been read, to prevent that.

        With `move`, the file itself may become the store's, and must not be written to again.
        """
        self._before_change()
        with self._doing("write", path):
            self._backend.put_file(path, source, check, move=move)

    def get_file(self, path: str, target: str) -> Content:
        """Copies to a new local file, and says what the copy holds."""
        with self._doing("make a local copy of", path):
            return self._backend.get_file(path, target)

    def open_stream(self, path: str) -> IO[bytes]:
        """As `open_read`, for reading once from start to end, with no copy on the way."""
        with self._doing("read", path):
            return self._backend.open_stream(path)

    def exists(self, path: str) -> bool:
        _require_inside(path)
        try:
            return self._backend.exists(path)
        except self._backend.failures as error:
            raise self._explain("look for", path, error) from None

    def size(self, path: str) -> int | None:
        """None if there is no such file. It costs no more than `exists`."""
        _require_inside(path)
        try:
            return self._backend.size(path)
        except FileNotFoundError:
            return None
        except self._backend.failures as error:
            raise self._explain("look for", path, error) from None

    def list(self, folder: str = "") -> list[str]:
        """The sorted paths, from the store's root, of the files at any depth under `folder`."""
        folder = folder.removesuffix("/")
        with self._doing("list", folder or "the files"):
            found = self._backend.find(folder)
            return sorted(path for path in found if not path.rpartition("/")[2].startswith(PARTIAL))

    def unfinished(self) -> Iterator[str]:
        """The files of writes that are under way, or whose writers were killed."""
        with self._doing("list", "the files"):
            found = self._backend.find("")
            yield from (path for path in found if _PARTIAL.fullmatch(path.rpartition("/")[2]))

    def uploads(self, folder: str) -> Sequence[Upload]:
        """A bucket's uploads into a folder that are under way, or whose writers were killed."""
        with self._doing("list the uploads into", folder):
            return self._backend.uploads(folder)

    def abort(self, upload: Upload, *, if_idle_since: float | None, dry_run: bool) -> bool:
        """Removes an upload's parts, unless one has been written after that time. Says whether it did."""
        with suppress(Missing), self._doing("abort", "an upload"):
            if if_idle_since is None or upload.last_written() <= if_idle_since:
                if not dry_run:
                    upload.abort()
                return True
        return False

    def delete(self, path: str) -> None:
        """Remove a file, or a folder with all that it holds. It need not exist."""
        self._before_change()
        with suppress(Missing), self._doing("delete", path):
            self._backend.delete(path)

    def modified(self, path: str) -> float:
        """When the file was last written, in seconds since the epoch by the store's clock."""
        with self._doing("read the age of", path):
            return self._backend.modified(path)

    @contextmanager
    def _doing(self, verb: str, path: str) -> Iterator[None]:
        _require_inside(path)
        try:
            yield
        except ChordalError:
            raise
        except self._backend.failures as error:
            raise self._explain(verb, path, error) from None

    def _explain(self, verb: str, path: str, error: Exception) -> Unavailable:
        shown = mask_url(self.url)
        if isinstance(error, FileNotFoundError) and verb not in ("write", "create"):
            return Missing(f"{path} is not in the store {shown}")
        reason = str(error).replace(self.url, shown) or type(error).__name__
        return Unavailable(f"cannot {verb} {path} in the store {shown}: {reason}")


class _Abandoned(Exception):
    """Unwinds a write without the caller's own exception being blamed on the store."""


def _require_inside(path: str) -> None:
    if "\0" in path or not _NO_NAMES.isdisjoint(path.split("/")):
        raise Refused(f"{path!r} is not a path inside the store")


def is_blob(path: str) -> bool:
    """Whether it is named after its digest. A user may keep other files in the store's folder or bucket."""
    return re.search(r"/([0-9a-f]{2})/\1[0-9a-f]{62}$", path) is not None


def blob_path(digest: str) -> str:
    if not (match := _DIGEST.fullmatch(digest)):
        raise Refused(f"{digest!r:.100} is not a digest: expected sha256: and 64 hex digits")
    return f"blobs/{match[1][:2]}/{match[1]}"


def _backend(url: str) -> "Folder | Remote":
    path = re.sub(r"^(file|local)://", "", url)
    if "://" not in path:
        return Folder(path)
    from chordal_shared.store.remote import Remote

    return Remote(url)
