"""Reads a sealed run from its bundle."""

import os
import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import groupby
from typing import IO

import msgspec

from chordal.engine.plans import decode_plan
from chordal.history.sealed import format as files
from chordal.history.sealed.bundle import Bundle, decoded, reading
from chordal.history.sealed.format import Damaged, RecordLine, SubworkflowLine, ValueLine
from chordal.history.sealed.lazy_plan import sparse_program
from chordal.history.view import RunView
from chordal.rules.graph_index import Program
from chordal_shared import identities
from chordal_shared.model.events import EventLine
from chordal_shared.model.records import EvidenceState

_BLOCK = 32 * 1024
_KEPT_BLOCKS = 128
_decode_records = msgspec.json.Decoder(RecordLine).decode_lines


class BundleView(RunView):
    """A sealed run. It holds little of the bundle in memory, and threads may share it."""

    def __init__(self, bundle: Bundle, evidence: EvidenceState = "finalized") -> None:
        super().__init__(bundle.manifest.run)
        self.bundle, self.manifest, self.evidence = bundle, bundle.manifest, evidence
        self.erased = bundle.manifest.erased is not None
        self._lock = threading.Lock()

    @classmethod
    def of_folder(cls, folder: str | os.PathLike[str]) -> "BundleView":
        return cls(Bundle.in_folder(folder))

    @cached_property
    def program(self) -> Program:
        from chordal.language.validation.analysis import collector_paused

        with reading(files.PLAN), collector_paused():
            return Program(decode_plan(self.plan_text()))

    @cached_property
    def sparse_program(self) -> Program:
        with reading(files.PLAN):
            return sparse_program(self.plan_text())

    def plan_text(self) -> bytes:
        return self.bundle.read(files.PLAN)

    def times(self) -> tuple[float, float]:
        return self.manifest.submitted, self.manifest.ended

    def documents(self) -> list[bytes]:
        children = self.bundle.lines(files.SUBWORKFLOWS, SubworkflowLine)
        return [self.bundle.read(files.DOCUMENT), *(child.base64 for child in children)]

    def stored_fields(self, names: Sequence[str]) -> list[str | None]:
        with self._lock, reading(files.RECORDS):
            found = self._records.find(names)
        return [found.get(name) for name in names]

    def all_stored_fields(self) -> Iterator[tuple[str, str]]:
        lines = self.bundle.lines(files.RECORDS, RecordLine)
        return ((line.field, str(line.value, "utf-8")) for line in lines)

    def events(self, start: int = 0, mentioning: str = "") -> Iterator[EventLine]:
        lines = self.bundle.lines(files.EVENTS, EventLine)
        return (e for e in lines if e.write >= start and (mentioning in e.operation or mentioning in e.event))

    def blob(self, digest: str) -> bytes:
        with self._lock:
            file, offsets = self._values
            if digest not in offsets:
                raise Damaged(f"{files.VALUES} lacks the value {digest}")
            file.seek(offsets[digest])
            line = decoded(files.VALUES, file.readline(), ValueLine)
        return value_text(self.bundle, line)

    @cached_property
    def _records(self) -> "_SortedRecords":
        return _SortedRecords(self.bundle.seekable(files.RECORDS, self))

    @cached_property
    def _values(self) -> tuple[IO[bytes], dict[str, int]]:
        file, offsets, offset = self.bundle.seekable(files.VALUES, self), {}, 0
        for line in file:
            offsets[decoded(files.VALUES, line, ValueLine).digest] = offset
            offset += len(line)
        return file, offsets


def value_text(bundle: Bundle, line: ValueLine) -> bytes:
    """Returns a large value, from the bundle or its store, after checking its digest."""
    if not line.value and bundle.store is not None:
        return bundle.store.get_blob(line.digest)
    if identities.digest(text := bytes(line.value)) != line.digest:
        raise Damaged(f"{files.VALUES} has something else in place of the value {line.digest}")
    return text


class _SortedRecords:
    """Finds fields by bisection, and decodes only the blocks of lines that hold them."""

    def __init__(self, file: IO[bytes]) -> None:
        self._offsets: list[int] = []
        self._firsts: list[str] = []
        self._block = lru_cache(_KEPT_BLOCKS)(partial(_read_block, file, self._offsets))
        offset = 0
        while line := file.readline():
            self._offsets.append(offset)
            self._firsts.append(msgspec.json.decode(line, type=RecordLine).field)
            file.seek(_BLOCK, os.SEEK_CUR)
            file.readline()
            offset = file.tell()
        self._offsets.append(offset)

    def find(self, names: Sequence[str]) -> dict[str, str]:
        found = {}
        for number, wanted in groupby(sorted(names), lambda name: bisect_right(self._firsts, name) - 1):
            block = self._block(number) if number >= 0 else {}
            found.update({name: str(block[name], "utf-8") for name in wanted if name in block})
        return found


def _read_block(file: IO[bytes], offsets: list[int], number: int) -> dict[str, msgspec.Raw]:
    file.seek(offsets[number])
    lines = _decode_records(file.read(offsets[number + 1] - offsets[number]))
    return {line.field: line.value for line in lines}
