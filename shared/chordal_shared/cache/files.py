"""The files that a step's values name, and their digests."""

import os
import stat
from collections.abc import Iterator
from typing import Any

from chordal_shared import identities
from chordal_shared.files import known_digests, places
from chordal_shared.files.locations import without_file_scheme
from chordal_shared.files.reference import as_ref

MOST_FILES = 100_000
_LONGEST_PATH = 4096
_SMALL = 64 * 1024


class TooManyFiles(Exception):
    """A folder holds more than is worth reading for a key."""


class TooSlow(Exception):
    """A quick look has met a folder, or a large file whose digest is not known."""


def texts_in(value: Any) -> Iterator[str]:
    """Each string at any depth that could be a path. Separators such as `/` and `.` are not taken for one."""
    waiting = [value]
    while waiting:
        found = waiting.pop()
        if isinstance(found, dict):
            waiting += [] if as_ref(found) else [*found, *found.values()]
        elif isinstance(found, list | tuple):
            waiting += found
        elif (
            isinstance(found, str) and len(found) < _LONGEST_PATH and found.strip("./") and "\0" not in found
        ):
            yield found


def digests_of(
    value: Any, *, names_only: bool = False, changed_since: float = 0.0, quickly: bool = False
) -> dict[str, str]:
    """The digest of each string in `value` that names a file or a folder."""
    digests = {path: digest_at(path, names_only, changed_since, quickly) for path in set(texts_in(value))}
    return {path: digest for path, digest in digests.items() if digest is not None}


def status_of(path: str) -> os.stat_result | None:
    """What `stat` says of a path or a `file:` URI, or None if it names nothing on this host."""
    try:
        return os.stat(_local(path))
    except (OSError, ValueError):
        return None


def digest_at(
    path: str, names_only: bool = False, changed_since: float = 0.0, quickly: bool = False
) -> str | None:
    """The digest of a file or a folder, or None for anything else. Raises `OSError` if it cannot be read.

    With `quickly`, it raises `TooSlow` rather than read much.
    """
    found = status_of(path)
    if found is None or found.st_ctime < changed_since:
        return None
    path = _local(path)
    if quickly and not _is_quick(path, found):
        raise TooSlow(path)
    if stat.S_ISDIR(found.st_mode):
        entries = [(name, "" if names_only else _content(os.path.join(path, name))) for name in _names(path)]
        return identities.digest(ascii(entries).encode())
    return ("file" if names_only else _content(path)) if stat.S_ISREG(found.st_mode) else None


def _is_quick(path: str, found: os.stat_result) -> bool:
    if stat.S_ISDIR(found.st_mode):
        return False
    return found.st_size <= _SMALL or bool(
        known_digests.recall(os.path.abspath(path), places.version_of(found))
    )


def _local(path: str) -> str:
    return without_file_scheme(path) if path.startswith("file:/") else os.path.expanduser(path)


def _names(folder: str) -> list[str]:
    names: list[str] = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        inner = parent[len(folder) :].lstrip(os.sep)
        names += (os.path.join(inner, name) for name in (*folders, *files))
        if len(names) > MOST_FILES:
            raise TooManyFiles(f"the folder {folder} holds more than {MOST_FILES:,} files")
    return sorted(names)


def _content(path: str) -> str:
    return places.digest_of_path(path).digest if os.path.isfile(path) else ""
