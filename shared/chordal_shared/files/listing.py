"""Finds the files that match a pattern, on this host or in a bucket."""

import glob
import itertools
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from chordal_shared.files import places, streams
from chordal_shared.files.locations import absolute, is_url, name_in
from chordal_shared.files.reference import FileError, FileRef

BAD_PATTERN = "CH-4401"
MOST_FILES = 1_000_000
_ESCAPED = re.compile(r"\[([*?[{])\]")
_CHOICE = re.compile(r"(?<!\[)\{([^{}]*,[^{}]*)\}")
_MOST_CHOICES = 1000
_SCHEMES = ("s3://",)


def whole_pattern(pattern: str, under: str = "") -> str:
    """The pattern from the root, or as a URL. `under` is a folder, whose name is taken as it is written."""
    try:
        if not pattern or (under and (is_url(pattern) or os.path.isabs(pattern))):
            raise ValueError("it is empty" if not pattern else "it must be relative, as it is under a folder")
        if under:
            whole = f"{_escaped(absolute(under)).rstrip('/')}/{pattern}"
        elif is_url(pattern):
            whole = absolute(pattern)
        else:
            whole = os.path.join(_escaped(os.getcwd()), os.path.expanduser(pattern))
        if is_url(whole) and (not whole.startswith(_SCHEMES) or "::" in whole):
            raise ValueError("only a local path or an s3:// URL can be listed")
    except ValueError as error:
        shown = pattern.partition("://")[0] + "://..." if is_url(pattern) else pattern
        raise FileError(f"the pattern {shown!r:.200} cannot be used: {error}", code=BAD_PATTERN) from None
    return whole


def find_files(pattern: str, under: str = "") -> list[FileRef]:
    """References with no MAC, in the order of their places. Raises `FileError`."""
    whole = whole_pattern(pattern, under)
    found: dict[str, Mapping[str, Any]] = {}
    with places.reading(whole):
        for each in _alternatives(whole):
            found |= _in_bucket(each) if is_url(whole) else _on_this_host(each)
    if len(found) > MOST_FILES:
        raise FileError(f"more than {MOST_FILES:,} files match {whole}", code=BAD_PATTERN)

    def described(place: str) -> FileRef:
        if not is_url(place):
            return places.describe(place, name_in(place))
        digest, size = places.digest_of(place, found[place])
        return FileRef("", name_in(place), size, digest, place)

    return streams.for_each(described, sorted(found), waits=is_url(whole))


def _escaped(text: str) -> str:
    return glob.escape(text).replace("{", "[{]")


def _alternatives(whole: str) -> list[str]:
    """`a_{1,2}` gives `a_1` and `a_2`."""
    parts = [part.split(",") if index % 2 else [part] for index, part in enumerate(_CHOICE.split(whole))]
    if math.prod(map(len, parts)) > _MOST_CHOICES:
        raise FileError(f"{whole} stands for more than {_MOST_CHOICES:,} patterns", code=BAD_PATTERN)
    return list(map("".join, itertools.product(*parts)))


def _on_this_host(whole: str) -> dict[str, Mapping[str, Any]]:
    """A folder that is missing is more likely a mistake than an empty list."""
    folder = os.path.dirname(whole)
    while glob.has_magic(_ESCAPED.sub("", folder)):
        folder = os.path.dirname(folder)
    folder = _ESCAPED.sub(r"\1", folder)
    try:
        os.scandir(folder).close()
    except OSError as error:
        raise FileError(f"the folder {folder} cannot be listed: {error.strerror}", code=BAD_PATTERN) from None
    real_folders: dict[str, str] = {}
    found: dict[tuple[str, str], str] = {}
    for path in sorted(glob.iglob(whole, recursive=True), key=lambda path: (len(path), path)):
        parent = os.path.dirname(path)
        if not os.path.isdir(path):
            # Links can lead to one folder by many paths, or round in a circle.
            if parent not in real_folders:
                real_folders[parent] = os.path.realpath(parent)
            found.setdefault((real_folders[parent], os.path.basename(path)), absolute(path))
    return {path: {} for path in found.values()}


def _in_bucket(whole: str) -> dict[str, Mapping[str, Any]]:
    scheme, _, pattern = whole.partition("://")
    filesystem, _ = places.locate(f"{scheme}://")
    if not filesystem.exists(bucket := pattern.partition("/")[0]):
        raise FileError(f"there is no bucket {bucket!r}, or it cannot be listed", code=BAD_PATTERN)
    hidden = pattern.count("/.")
    return {
        f"{scheme}://{path}": info
        for path, info in filesystem.glob(pattern, detail=True).items()
        if info["type"] == "file" and not path.endswith("/") and path.count("/.") <= hidden
    }
