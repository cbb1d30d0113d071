"""A sealed run, read as a live one is."""

import os
import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import IO

import msgspec

from chordal.engine.plans import decode_plan
from chordal.history.sealed.bundle import Bundle, decoded, reading
from chordal.history.sealed.format import (
    DOCUMENT,
    EVENTS,
    PLAN,
    RECORDS,
    SUBWORKFLOWS,
    VALUES,
    Damaged,
    EventLine,
    RecordLine,
    SubworkflowLine,
    ValueLine,
)
from chordal.history.sealed.lazy_plan import sparse_program
from chordal.history.view import RunView
from chordal.rules.graph_index import Program
from chordal_shared import identities
from chordal_shared.model.records import EvidenceState

_BLOCK = 32 * 1024
_KEPT_BLOCKS = 128
_decode_records = msgspec.json.Decoder(RecordLine).decode_lines


class BundleView(RunView):
    def __init__(self, bundle: Bundle, standing: EvidenceState = "finalized") -> None:
        super().__init__(bundle.manifest.run)
        self.bundle, self.manifest, self.standing = bundle, bundle.manifest, standing
        self._lock = threading.Lock()

    @classmethod
    def of_folder(cls, folder: str | os.PathLike[str]) -> "BundleView":
        return cls(Bundle.in_folder(folder))

    @cached_property
    def program(self) -> Program:
        from chordal.language.validation.analysis import collector_paused

        with reading(PLAN), collector_paused():
            return Program(decode_plan(self.bundle.read(PLAN)))

    @cached_property
    def sparse_program(self) -> Program:
        with reading(PLAN):
            return sparse_program(self.bundle.read(PLAN))

    def documents(self) -> list[bytes]:
        """The source of each of the plan's graphs."""
        children = self.bundle.lines(SUBWORKFLOWS, SubworkflowLine)
        return [self.bundle.read(DOCUMENT), *(child.base64 for child in children)]

    def fields(self, names: Sequence[str]) -> list[str | None]:
        with self._lock, reading(RECORDS):
            found = self._records.find(names)
        return [found.get(name) for name in names]

    def all_fields(self) -> Iterator[tuple[str, str]]:
        return ((line.field, str(line.value, "utf-8")) for line in self.bundle.lines(RECORDS, RecordLine))

    def events(self) -> Iterator[EventLine]:
        return self.bundle.lines(EVENTS, EventLine)

    def log(self, start: int = 0) -> Iterator[str]:
        for write, group in groupby(self.events(), lambda line: line.write):
            if write >= start:
                lines = list(group)
                events = [(e.operation, e.event, e.attempt, e.detail)[: 3 + bool(e.detail)] for e in lines]
                yield msgspec.json.encode((lines[0].time, lines[0].worker, lines[0].task, events)).decode()

    def blob(self, digest: str) -> bytes:
        with self._lock:
            file, offsets = self._values
            if digest not in offsets:
                raise Damaged(f"{VALUES} lacks the value {digest}")
            file.seek(offsets[digest])
            line = decoded(VALUES, file.readline(), ValueLine)
        return value_text(self.bundle, line)

    @cached_property
    def _records(self) -> "_SortedRecords":
        return _SortedRecords(self.bundle.seekable(RECORDS, self))

    @cached_property
    def _values(self) -> tuple[IO[bytes], dict[str, int]]:
        file, offsets, offset = self.bundle.seekable(VALUES, self), {}, 0
        for line in file:
            offsets[decoded(VALUES, line, ValueLine).digest] = offset
            offset += len(line)
        return file, offsets


def value_text(bundle: Bundle, line: ValueLine) -> bytes:
    if not line.value and bundle.store is not None:
        return bundle.store.get_blob(line.digest)
    if identities.digest(text := bytes(line.value)) != line.digest:
        raise Damaged(f"{VALUES} has something else in place of the value {line.digest}")
    return text


class _SortedRecords:
    """Finds fields by bisection, and decodes only the blocks of lines that hold them."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets: list[int] = []
        self._firsts: list[str] = []
        self._blocks: dict[int, dict[str, msgspec.Raw]] = {}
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

    def _block(self, number: int) -> dict[str, msgspec.Raw]:
        if number not in self._blocks:
            if len(self._blocks) >= _KEPT_BLOCKS:
                self._blocks.clear()
            self._file.seek(self._offsets[number])
            lines = _decode_records(self._file.read(self._offsets[number + 1] - self._offsets[number]))
            self._blocks[number] = {line.field: line.value for line in lines}
        return self._blocks[number]
