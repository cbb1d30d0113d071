"""Streams a run into a bundle."""

import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from typing import IO, Protocol

import msgspec

from chordal.evidence.indexes import Indexer, encode_lines
from chordal.history.sealed import format as files
from chordal.history.sealed.bundle import CHUNK, IN_MEMORY, Tally, checksum_line
from chordal.history.sealed.format import (
    Erasure,
    EventLine,
    File,
    Manifest,
    RecordLine,
    SubworkflowLine,
    ValueLine,
)
from chordal.rules.graph_index import Program
from chordal_shared.model.records import RESULT, Head, Result

Opener = Callable[[str], AbstractContextManager[IO[bytes]]]


class Source(Protocol):
    """What a bundle is made from. Events and records come in batches, and records in order of field."""

    run_id: str
    namespace: str
    head: Head

    @property
    def program(self) -> Program: ...
    def plan(self) -> Iterable[bytes]: ...
    def documents(self) -> list[bytes]: ...
    def events(self) -> Iterable[list[EventLine]]: ...
    def records(self) -> Iterable[list[RecordLine]]: ...
    def values(self, digests: set[str]) -> Iterable[ValueLine]: ...
    def erasure(self) -> Erasure | None: ...


class Writer:
    def __init__(self, opener: Opener) -> None:
        self._opener = opener
        self.files: dict[str, File] = {}

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        """A file that would be empty is left out."""
        tally, rest = Tally(), filter(None, chunks)
        if first := next(rest, None):
            with self._opener(name) as file:
                for chunk in chain([first], rest):
                    tally.add(chunk)
                    file.write(chunk)
            self.files[name] = tally.file

    def finish(self, manifest: Manifest, sign: Callable[[bytes], bytes] | None = None) -> Manifest:
        manifest = msgspec.structs.replace(manifest, files=dict(self.files))
        text = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
        self.write(files.MANIFEST, [text])
        self.write(files.CHECKSUM, [checksum_line(text)])
        if sign is not None:
            self.write(files.SIGNATURE, [sign(text)])
        return manifest


@contextmanager
def archive_writer(file: IO[bytes]) -> Iterator[Writer]:
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        yield Writer(lambda name: archive.open(name, "w", force_zip64=True))


def write_bundle(source: Source, writer: Writer) -> Manifest:
    _write_documents(source, writer)
    writer.write(files.PLAN, source.plan())
    results: list[Result] = []
    with ExitStack() as cleanup:
        aside = {
            name: cleanup.enter_context(tempfile.SpooledTemporaryFile(IN_MEMORY)) for name in files.INDEXES
        }
        erased = source.erasure() is not None
        indexer = Indexer(
            source.program, source.head, source.namespace, lambda name, more: aside[name].write(more), erased
        )
        writer.write(files.EVENTS, _events(source, indexer))
        writer.write(files.RECORDS, _records(source, indexer, results))
        for name, file in aside.items():
            writer.write(name, _from_the_start(file))
    writer.write(files.VALUES, (encode_lines([line]) for line in source.values(indexer.blobs)))
    manifest = indexer.manifest(source.run_id, results[0])
    return writer.finish(msgspec.structs.replace(manifest, erased=source.erasure()))


def _write_documents(source: Source, writer: Writer) -> None:
    document, *children = source.documents()
    writer.write(files.DOCUMENT, [document])
    writer.write(files.SUBWORKFLOWS, [encode_lines(SubworkflowLine(*one) for one in enumerate(children, 1))])


def _events(source: Source, indexer: Indexer) -> Iterator[bytes]:
    for batch in source.events():
        indexer.add_events(batch)
        yield encode_lines(batch)


def _records(source: Source, indexer: Indexer, results: list[Result]) -> Iterator[bytes]:
    for batch in source.records():
        indexer.add_records(batch)
        results += [msgspec.json.decode(line.value, type=Result) for line in batch if line.field == RESULT]
        yield encode_lines(batch)


def _from_the_start(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    while chunk := file.read(CHUNK):
        yield chunk
