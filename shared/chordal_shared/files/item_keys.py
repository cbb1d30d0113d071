"""The keys that a loop gives its items when each is a file or holds one, and the workflow names no key."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from chordal_shared.files.reference import FileRef, by_content, refs_in

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def all_hold_files(items: Sequence[Any]) -> bool:
    return bool(items) and all(any(refs_in(item)) for item in items)


def keys_by_file(items: Sequence[Any]) -> list[str]:
    """A distinct key for each item, which is the name of its first file unless another's has that name too.

    Such files are told apart by the folders above them, and failing that the items are by their content.
    """
    paths = [_path_of(next(refs_in(item))) for item in items]
    keys = [path[-1] for path in paths]
    repeated, depth = _repeated(keys, range(len(keys))), 1
    while repeated:
        depth += 1
        for index in repeated:
            if len(path := paths[index]) >= depth:
                keys[index] = "/".join(path[-depth:])
            else:
                digest = hashlib.sha256(_encode_sorted(by_content(items[index]))).hexdigest()
                keys[index] = f"{path[-1]} {digest[:12]}"
        repeated = _repeated(keys, [index for index in repeated if len(paths[index]) >= depth])
    return _numbered(keys)


def _path_of(file: FileRef) -> list[str]:
    """The folders of its place, if it has one, and then its name."""
    parts = [*(file.place or "").split("/")[:-1], file.name]
    return [unicodedata.normalize("NFC", part) for part in parts]


def _repeated(keys: list[str], among: Sequence[int]) -> list[int]:
    counts = Counter(keys[index] for index in among)
    return [index for index in among if counts[keys[index]] > 1]


def _numbered(keys: list[str]) -> list[str]:
    """Numbers the second and later of the items that are alike in everything."""
    times, taken, numbered = Counter[str](), set(keys), []
    for key in keys:
        times[key] += 1
        while times[key] > 1 and f"{key} ({times[key]})" in taken:
            times[key] += 1
        numbered.append(key if times[key] == 1 else f"{key} ({times[key]})")
    return numbered
