"""Chooses the paths under which the files of a value are published.

A file has its own name. Where two parts of a value would then collide, each part gets a folder: a member of a
map is named after its key, and one of a list after the loop item that made it, or else its position.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from chordal.evidence.file_lineage import FileLineage
from chordal.history.view import RunView
from chordal.rules.graph_index import OperationRef
from chordal_shared.files.reference import FileRef, as_ref, refs_in
from chordal_shared.model.records import Operation

Layout = list[tuple[str, FileRef]]
_UNFIT = re.compile(r"[/\\%\x00-\x1f\x7f]|^\.(?=\.?$)")


class FileNamer:
    def __init__(self, view: RunView, genuine: Iterable[FileRef]) -> None:
        self._view, self._genuine, self._lineage = view, set(genuine), FileLineage(view)
        self._times_named: Counter[FileRef] = Counter()
        self._followed: set[FileRef] = set()

    def layout(self, value: Any) -> Layout:
        """Each file of the value with its path. No two paths are alike, even where case does not count."""
        if ref := as_ref(value):
            return [(ref.name, ref)] if ref in self._genuine else []
        if not isinstance(value, dict | list):
            return []
        members = value.items() if isinstance(value, dict) else enumerate(value)
        parts = [(key, layout) for key, member in members if (layout := self.layout(member))]
        tops = (top for _, layout in parts for top in {path.partition("/")[0] for path, _ in layout})
        if _are_distinct(tops):
            return [entry for _, layout in parts for entry in layout]
        names = [
            (key,) if isinstance(key, str) else self._item_of(one[-1][1]) or (str(key),) for key, one in parts
        ]
        labels = [_as_name(choices[0]) for choices in names]
        if not _are_distinct(labels):
            labels = [_as_name(choices[-1]) for choices in names]
        if not _are_distinct(labels):
            labels = [f"{position}-{label}" for position, label in enumerate(labels)]
        folders = zip(labels, (layout for _, layout in parts), strict=True)
        return [(f"{label}/{path}", ref) for label, layout in folders for path, ref in layout]

    def _item_of(self, file: FileRef) -> tuple[str, ...]:
        """Items that made the very same file take turns, in the order of their list."""
        if not (makers := self._lineage.makers.get(file)):
            return ()
        self._times_named[file] += 1
        maker = makers[(self._times_named[file] - 1) % len(makers)]
        item = next(filter(_is_item, maker.outwards()), None)
        return self._names_of(item) if item else ()

    def _names_of(self, item: OperationRef) -> tuple[str, ...]:
        """Its key or its index, which comes after the folders alone if the key is a file's path.

        One that only a digest tells from others is named as its own file is.
        """
        key, stored = str(item.iteration[-1]), (self._view.get(item.id, Operation) or Operation()).item
        file = next(refs_in(self._view.value(stored)), None) if stored else None
        if file and key.startswith(f"{file.name} ") and file not in self._followed:
            self._followed.add(file)
            return self._item_of(file) or (key,)
        return (key.removesuffix(f"/{file.name}"), key) if file else (key,)


def _is_item(ref: OperationRef) -> bool:
    return ref.scope.kind == "iteration"


def _as_name(label: str) -> str:
    return _UNFIT.sub(lambda found: "%2E" if found[0] == "." else quote(found[0], safe=""), label) or "%"


def _are_distinct(names: Iterable[str]) -> bool:
    counts = Counter(unicodedata.normalize("NFC", name).casefold() for name in names)
    return max(counts.values(), default=1) == 1
