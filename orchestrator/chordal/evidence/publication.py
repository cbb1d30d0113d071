"""Puts content at a promotion's destination: one file, or many in a folder."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from msgspec.structs import replace

from chordal.evidence.file_names import Layout
from chordal.history.sealed.bundle import FileHasher, chunks_of
from chordal_shared.errors import Refused
from chordal_shared.files import places, streams
from chordal_shared.files.locations import is_url
from chordal_shared.files.reference import FileError, FileRef, Member, folder_ref, member_ref
from chordal_shared.files.scratch import drafts_in, remove_abandoned, scratch_folder
from chordal_shared.settings import mask_url
from chordal_shared.store.files import FileStore
from chordal_shared.store.folder import make_folder, sync_file, sync_folder
from chordal_shared.store.store import Store

_OVERWRITE = "to replace it, give --overwrite"


class Published(NamedTuple):
    digest: str
    files: int | None = None
    owns_folder: bool = False


def chunks_at(url: str) -> Iterator[bytes]:
    location, name = _split(url)
    with location.open_stream(name) as file:
        yield from chunks_of(file)


def publish_file(
    chunks: Iterator[bytes], destination: str, overwrite: bool, executable: bool = False
) -> Published:
    """Writes one file atomically. Repeating that is harmless."""
    location, name = _split(destination)
    is_local = not is_url(destination)
    if is_local and os.path.isdir(destination):
        raise Refused(f"{destination} is a folder; name the file")
    if not overwrite and location.exists(name):
        wanted = FileHasher(chunks)
    else:
        wanted = FileHasher()
        if is_local:
            make_folder(Path(destination).parent)
        with location.open_write(name, replace=overwrite) as file:
            if is_local:
                _share_as_its_folder_does(file, Path(destination), executable)
            for chunk in chunks:
                wanted.add(chunk)
                file.write(chunk)
    if FileHasher(chunks_at(destination)).file != wanted.file:
        raise Refused(f"{mask_url(destination)} holds something else; {_OVERWRITE}")
    return Published(wanted.file.digest)


def checked_chunks(ref: FileRef, files: FileStore) -> Iterator[bytes]:
    """A file's content. It raises at the end if that was not what its digest says."""
    hasher = FileHasher()
    with files.open(ref) as stream:
        for chunk in chunks_of(stream):
            hasher.add(chunk)
            yield chunk
    if hasher.file.digest != ref.digest:
        raise Refused(f"{mask_url(ref.place or ref.name)} has changed since the run")


class FolderPublication:
    """Publishes files in a folder. `layout` has each one's path, which is empty for the folder itself.

    All is copied and checked before the destination is touched. A new local folder appears in one rename, and
    so does one that replaces an earlier promotion. In any other, each file appears by itself.
    """

    def __init__(self, layout: Layout, files: FileStore, destination: str) -> None:
        self._files, self._destination = files, destination.rstrip("/") or "/"
        self._members: list[Member] = []
        self._sources: dict[str, FileRef] = {}
        for path, ref in layout:
            if not ref.folder:
                self._add(path, Member(path, ref.digest, ref.size, ref.executable), ref)
                continue
            members = files.members(ref)
            for member in members:
                self._add(os.path.join(path, member.path), member, member_ref(ref, member))
            if path and not members:
                self._members.append(Member(path))
        if is_url(destination):
            self._members = self._without_links()
        self.digest = folder_ref("", self._members).digest

    def publish(self, overwrite: bool, earlier: set[str]) -> Published:
        """`earlier` has the digests with which promotions of this output have left the whole folder."""
        place, count = self._destination, len(self._sources)
        if os.path.lexists(place) and not os.path.isdir(place):
            raise Refused(f"{place} is a file; name a folder")
        for folder in () if is_url(place) else (place, os.path.dirname(place)):
            remove_abandoned(folder)
        is_new = _is_empty(place)
        old = places.members(place) if earlier and not is_new else []
        is_own = folder_ref("", old).digest in earlier
        if is_own and folder_ref("", old).digest == self.digest:
            return Published(self.digest, count, True)
        if is_own and not overwrite:
            raise Refused(f"{mask_url(place)} holds what an earlier promotion left there; {_OVERWRITE}")
        is_whole = is_new or is_own
        wanted = (
            self._members if is_whole else [one for one in self._members if self._is_needed(one, overwrite)]
        )
        swaps = is_whole and _can_be_renamed(place)
        beside = None if is_url(place) else os.path.dirname(place) if swaps else place
        make_folder(Path(beside or "."))
        with drafts_in(beside) if beside else scratch_folder() as scratch:
            draft = os.path.join(scratch, "new")
            places.build_folder(draft, wanted, self._fetch, waits=True)
            if swaps:
                _swap(draft, place, os.path.join(scratch, "old"))
            else:
                self._move_in(draft, wanted, old if is_own else [])
        return Published(self.digest, count, is_whole)

    def _add(self, path: str, member: Member, source: FileRef) -> None:
        self._members.append(replace(member, path=path))
        if member.digest:
            self._sources[path] = source

    def _without_links(self) -> list[Member]:
        """An object store has no links, empty folders or modes."""
        if link := next((member.path for member in self._members if member.link), None):
            raise Refused(f"{link!r} is a symbolic link, which cannot be published at a URL")
        return [replace(member, executable=False) for member in self._members if member.digest]

    def _is_needed(self, member: Member, overwrite: bool) -> bool:
        """Whether the destination lacks it. Raises `Refused` if something is in its way."""
        target = f"{self._destination}/{member.path}"
        if is_url(target):
            location, name = _split(target)
            if not location.exists(name):
                return True
        elif os.path.realpath(parent := os.path.dirname(target)) != os.path.normpath(parent):
            raise Refused(f"{target} lies behind a symbolic link, which may lead out of the destination")
        elif not os.path.lexists(target):
            if blocker := next((up for up in Path(target).parents if up.exists() and not up.is_dir()), None):
                raise Refused(f"{blocker} is a file, where a folder is to be")
            return True
        elif os.path.isdir(target) and not os.path.islink(target):
            if member.digest or member.link:
                raise Refused(f"{target} is a folder, where a file is to be")
            return False
        elif not (member.digest or member.link):
            raise Refused(f"{target} is a file, where a folder is to be")
        with suppress(FileError):
            if (
                os.readlink(target) == member.link
                if os.path.islink(target)
                else (places.digest_of(target).digest == member.digest)
            ):
                return False
        if not overwrite:
            raise Refused(f"{mask_url(target)} holds something else; {_OVERWRITE}")
        return True

    def _fetch(self, member: Member, target: str) -> None:
        self._files.copy_to(self._sources[member.path], target)
        with open(target, "rb") as file:
            sync_file(file.fileno())

    def _move_in(self, draft: str, members: list[Member], replaced: list[Member]) -> None:
        place = self._destination
        location = Store(place)

        def move(member: Member) -> None:
            source, target = os.path.join(draft, member.path), Path(place, member.path)
            if is_url(place):
                location.put_file(member.path, source, lambda: None)
            elif member.digest or member.link:
                make_folder(target.parent)
                os.replace(source, target)
                sync_folder(target.parent)
            else:
                make_folder(target)

        streams.for_each(move, members, waits=True)
        kept = {str(up) for member in members for up in (member.path, *Path(member.path).parents)}
        for member in replaced:
            if member.path not in kept:
                location.delete(member.path)


def _is_empty(place: str) -> bool:
    if is_url(place):
        filesystem, path = places.locate(place)
        with places.reading(place), suppress(FileNotFoundError):
            return not filesystem.ls(path)
        return True
    return not os.path.isdir(place) or not any(Path(place).iterdir())


def _can_be_renamed(place: str) -> bool:
    """A shell that stands in the folder would be left in the old one."""
    if is_url(place) or os.path.ismount(place) or Path.cwd().is_relative_to(place):
        return False
    return not os.path.exists(place) or os.access(os.path.dirname(place), os.W_OK)


def _swap(draft: str, place: str, aside: str) -> None:
    for folder, _, _ in os.walk(draft):
        sync_folder(folder)
    if os.path.isdir(place):
        shutil.copymode(place, draft)
        os.rename(place, aside)
    try:
        os.rename(draft, place)
    except BaseException:
        if os.path.isdir(aside):
            os.rename(aside, place)
        raise
    sync_folder(os.path.dirname(place))


def _split(url: str) -> tuple[Store, str]:
    folder, slash, name = url.rpartition("/")
    return Store(folder or slash or "."), name


def _share_as_its_folder_does(file: IO[bytes], path: Path, executable: bool) -> None:
    """Lets those who can read the folder read a new file. One that is replaced keeps its mode."""
    new = path.parent.stat().st_mode & (0o755 if executable else 0o644)
    os.fchmod(file.fileno(), path.stat().st_mode & 0o777 if path.exists() else new)
