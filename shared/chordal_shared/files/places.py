"""Reads files and folders where they lie, at a path or a URL. One that has not changed is read only once."""

import errno
import hashlib
import io
import os
import stat
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

from msgspec.structs import replace

from chordal_shared.files import known_digests, streams
from chordal_shared.files.locations import is_url
from chordal_shared.files.reference import (
    CHANGED,
    NOT_MOVED,
    FileError,
    FileRef,
    Member,
    folder_ref,
    member_ref,
)
from chordal_shared.files.scratch import scratch_folder
from chordal_shared.files.streams import Content

MOST_MEMBERS = 1_000_000
_TICK, _COARSE_TICK = 0.05, 2.05
"""A file that is written twice within one tick of its file system's clock keeps the same times."""
_WORTH_A_TICK = 16 << 20
_VERSIONS = ("ETag", "etag", "generation")
_WRONG_PLACE = (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError, ImportError)


def locate(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path in it."""
    import fsspec

    filesystem, path = fsspec.url_to_fs(url, use_listings_cache=False)
    return filesystem, path


@contextmanager
def reading(place: str) -> Iterator[None]:
    """Turns a failure of any file system into a `FileError`."""
    try:
        yield
    except FileError:
        raise
    except Exception as error:
        lasts = isinstance(error, (*_WRONG_PLACE, ValueError))
        reason = "it does not exist" if isinstance(error, FileNotFoundError) else reason_of(error)
        raise FileError(f"cannot read {place}: {reason}", code=None if lasts else NOT_MOVED) from error


def reason_of(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def describe(place: str, name: str, *, folder: bool = False) -> FileRef:
    """A reference to what is at the place now, with no MAC. Raises `FileError`."""
    if folder:
        return folder_ref(name, members(place), place)
    with reading(place):
        if is_url(place):
            digest, size = digest_of(place)
            return FileRef("", name, size, digest, place)
        digest, size = digest_of_path(place, found := os.stat(place))
        return FileRef("", name, size, digest, place, executable=bool(found.st_mode & stat.S_IXUSR))


def check(ref: FileRef) -> None:
    """Raises `FileError` unless what is at the reference's place is what it was."""
    require_same(ref, describe(ref.place or "", ref.name, folder=ref.folder).digest)


def require_same(ref: FileRef, digest: str) -> None:
    if digest != ref.digest:
        raise FileError(
            f"the {ref.kind} {ref.place} has changed since it was given to the run: its digest was "
            f"{ref.digest:.19} and is {digest:.19}",
            code=CHANGED,
        )


def digest_of(place: str, info: Mapping[str, Any] | None = None) -> Content:
    """`info` is what a listing has said of a URL, which saves asking again."""
    with reading(place):
        return digest_in(*locate(place), info) if is_url(place) else digest_of_path(place)


def members(place: str) -> list[Member]:
    with reading(place):
        if not is_url(place):
            return read_folder(place, digest_of, waits=False)
        filesystem, root = locate(place)
        root = root.rstrip("/") + "/"
        found = filesystem.find(root, detail=True)
        files = {path.removeprefix(root): info for path, info in found.items() if path.startswith(root)}
        if not files and not filesystem.isdir(root):
            raise FileNotFoundError(place)

        def member(path: str) -> Member:
            if {"", ".", ".."} & set(path.split("/")):
                raise ValueError(f"it holds {path!r}, which cannot be a file's path")
            return Member(path, *digest_of(f"{place.rstrip('/')}/{path}", files[path]))

        return streams.for_each(member, [path for path in files if path[-1:] not in ("", "/")], waits=True)


def read_folder(root: str, read: Callable[[str], Content], *, waits: bool) -> list[Member]:
    """The members of a local folder. `read` is given the path of each file."""

    def completed(member: Member) -> Member:
        if not member.digest:
            return member
        digest, size = read(path := os.path.join(root, member.path))
        return replace(member, digest=digest, size=size, executable=is_executable(path))

    return streams.for_each(completed, _entries(root), waits=waits)


def is_executable(path: str) -> bool:
    return bool(os.stat(path).st_mode & stat.S_IXUSR)


def open_stream(place: str) -> IO[bytes]:
    return open_in(*locate(place)) if is_url(place) else open(place, "rb", buffering=0)


def open_in(filesystem: Any, path: str) -> IO[bytes]:
    # With a block size of 0, a web server need not know about ranges.
    blocks = 0 if path.startswith(("http://", "https://")) else 8 * streams.CHUNK
    stream: IO[bytes] = filesystem.open(path, "rb", block_size=blocks)
    return stream


def _copy_file(place: str, target: str) -> Content:
    """Copies a file to a new local one, and says what the copy holds."""
    with reading(place):
        if not is_url(place):
            return streams.copy_file(place, target)
        streams.download(*locate(place), target)
        return streams.measure_file(target)


def build_folder(root: str, entries: list[Member], fetch: Callable[[Member, str], None], waits: bool) -> None:
    """Makes a new local folder. `fetch` is given each file, and the path at which to make it."""
    os.mkdir(root)
    for member in entries:
        path = os.path.join(root, member.path)
        os.makedirs(os.path.dirname(path) if member.digest or member.link else path, exist_ok=True)
        if member.link:
            os.symlink(member.link, path)
    files = [member for member in entries if member.digest]
    streams.for_each(lambda member: fetch(member, os.path.join(root, member.path)), files, waits=waits)


def version_of(found: os.stat_result) -> str:
    return f"{found.st_dev} {found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def require_file(path: str, found: os.stat_result) -> None:
    if not stat.S_ISREG(found.st_mode):
        what = "a folder, not a file" if stat.S_ISDIR(found.st_mode) else "not a regular file"
        raise FileError(f"cannot read {path}: it is {what}")


def require_unchanged(path: str, before: os.stat_result) -> None:
    after = os.stat(path)
    if edit_state(after) != edit_state(before):
        raise FileError(f"the file {path} changed while it was being read", code=CHANGED)


def copy(ref: FileRef, target: str) -> None:
    """Makes a checked copy of an outside file or folder at a new local path."""
    place = ref.place or ""
    with reading(place):
        if ref.folder:
            require_same(ref, folder_ref(ref.name, found := members(place)).digest)
            build_folder(target, found, lambda one, to: copy(member_ref(ref, one), to), is_url(place))
        else:
            require_same(ref, _copy_file(place, target).digest)
            if ref.executable:
                make_executable(target)


def make_executable(path: str) -> None:
    os.chmod(path, os.stat(path).st_mode | 0o111)


class LoneOpener:
    """Opens a file with no worker or client at hand, as in a unit test. It `trusts` only one named there."""

    was_asked_for_a_place = False

    def __init__(self, *, trusts: bool) -> None:
        self._trusts = trusts
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def is_genuine(self, ref: FileRef) -> bool:
        return False

    def path_of(self, ref: FileRef) -> str:
        if self._folder is None:
            folder = scratch_folder()
            self.copy_to(ref, os.path.join(folder.name, ref.name))
            self._folder = folder
        return os.path.join(self._folder.name, ref.name)

    def copy_to(self, ref: FileRef, target: str) -> None:
        if not self._trusts:
            raise FileError(f"the {ref.kind} {ref.name!r} can be opened only by a step or through a client")
        copy(ref if ref.digest else describe(ref.place or "", ref.name, folder=ref.folder), target)


def digest_of_path(path: str, found: os.stat_result | None = None) -> Content:
    """As `digest_of`, for a local file. It raises `OSError` too. `found` saves a `stat`."""
    require_file(path, found := found or os.stat(path))
    if digest := known_digests.recall(key := os.path.abspath(path), version := version_of(found)):
        return Content(digest, found.st_size)
    tick = _TICK if found.st_ctime_ns % 10**9 else _COARSE_TICK
    if 0 < (wait := found.st_ctime + tick - time.time()) <= _TICK and found.st_size > _WORTH_A_TICK:
        time.sleep(wait)
        wait = 0
    content = streams.measure_file(path)
    require_unchanged(path, found)
    if wait <= 0 and content.size == found.st_size:
        known_digests.remember(key, version, content.digest)
    return content


def digest_in(filesystem: Any, path: str, info: Mapping[str, Any] | None = None) -> Content:
    """As `digest_of`, in an fsspec file system, whose own errors it raises."""
    if "file" in filesystem.protocol:
        return digest_of_path(path)
    url, info = filesystem.unstrip_protocol(path), info or filesystem.info(path)
    if info["type"] == "directory":
        raise FileError(f"cannot read {url}: it is a folder, not a file")
    version = _version_in(info)
    if version and (digest := known_digests.recall(url, version)):
        return Content(digest, info["size"])
    if "s3" in filesystem.protocol and info["size"] <= streams.CHUNK:
        # One request will do where the ETag is the content's MD5, which shows that they are of one version.
        content = streams.measure(
            io.BytesIO(data := filesystem.cat_file(path, start=0 if info["size"] else None))
        )
        is_of_version = hashlib.md5(data, usedforsecurity=False).hexdigest() in (version or "")
    else:
        with open_in(filesystem, path) as stream:
            content, is_of_version = streams.measure(stream), False
    if version and not is_of_version and version != _version_in(filesystem.info(path)):
        raise FileError(f"the file {url} changed while it was being read", code=CHANGED)
    if version:
        known_digests.remember(url, version, content.digest)
    return content


def _version_in(info: Mapping[str, Any]) -> str | None:
    """A time alone is too coarse to tell two versions apart, and a weak ETag does not try to."""
    tag = next((str(info[name]) for name in _VERSIONS if info.get(name)), None)
    return None if not tag or tag.startswith("W/") or info["size"] is None else f"{tag} {info['size']}"


def _entries(root: str) -> list[Member]:
    """A link that stays inside the folder is kept as one, and any other stands for what it leads to."""
    found: list[Member] = []
    real_root = os.path.realpath(root)
    waiting: list[tuple[str, tuple[str, ...]]] = [("", (real_root,))]
    while waiting:
        inner, above = waiting.pop()
        with os.scandir(os.path.join(root, inner)) as listing:
            entries = list(listing)
        if inner and not entries:
            found.append(Member(inner))
        for entry in entries:
            path = os.path.join(inner, entry.name)
            try:
                path.encode()
            except UnicodeEncodeError:
                raise FileError(f"cannot read {root}: the name {path!r} is not UTF-8 text") from None
            real = os.path.realpath(entry.path) if entry.is_symlink() else os.path.join(above[-1], entry.name)
            if entry.is_symlink() and (real + "/").startswith(real_root + "/"):
                target = os.path.relpath(real, os.path.join(real_root, inner))
                found.append(Member(path, link=target))
            elif not entry.is_dir():
                found.append(Member(path, "unread"))
            elif real in above:
                raise FileError(f"cannot read {entry.path}: {os.strerror(errno.ELOOP)}")
            else:
                waiting.append((path, (*above, real)))
        if len(found) + len(waiting) > MOST_MEMBERS:
            raise FileError(f"cannot read {root}: it holds more than {MOST_MEMBERS:,} files")
    return found


def edit_state(found: os.stat_result) -> tuple[int, int, int]:
    """What changes when a file is written or replaced, and not when it only gains a link."""
    return found.st_ino, found.st_size, found.st_mtime_ns
