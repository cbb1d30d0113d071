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
from chordal.history.sealed.bundle import IN_MEMORY, FileHasher, checksum_line, chunks_of
from chordal.history.sealed.format import (
    Erasure,
    FileDigest,
    Manifest,
    RecordLine,
    SubworkflowLine,
    ValueLine,
)
from chordal.rules.graph_index import Program
from chordal_shared.model.events import EventLine
from chordal_shared.model.fields import RESULT
from chordal_shared.model.records import Head, RunResult

Opener = Callable[[str], AbstractContextManager[IO[bytes]]]


class BundleSource(Protocol):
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


class BundleWriter:
    """Writes a bundle's files through `opener`, and then a manifest that lists their digests."""

    def __init__(self, opener: Opener) -> None:
        self._opener = opener
        self.files: dict[str, FileDigest] = {}

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        """Writes one file, unless it would be empty."""
        hasher, rest = FileHasher(), filter(None, chunks)
        if first := next(rest, None):
            with self._opener(name) as file:
                for chunk in chain([first], rest):
                    hasher.add(chunk)
                    file.write(chunk)
            self.files[name] = hasher.file

    def finish(self, manifest: Manifest, sign: Callable[[bytes], bytes] | None = None) -> Manifest:
        manifest = msgspec.structs.replace(manifest, files=dict(self.files))
        text = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
        self.write(files.MANIFEST, [text])
        self.write(files.CHECKSUM, [checksum_line(text)])
        if sign is not None:
            self.write(files.SIGNATURE, [sign(text)])
        return manifest


@contextmanager
def archive_writer(file: IO[bytes]) -> Iterator[BundleWriter]:
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        yield BundleWriter(lambda name: archive.open(name, "w", force_zip64=True))


def write_bundle(source: BundleSource, writer: BundleWriter) -> Manifest:
    """Writes every file. An archive takes one at a time, so the indexes wait in temporary files."""
    _write_documents(source, writer)
    writer.write(files.PLAN, source.plan())
    results: list[RunResult] = []
    with ExitStack() as cleanup:
        aside = {
            name: cleanup.enter_context(tempfile.SpooledTemporaryFile(IN_MEMORY)) for name in files.INDEXES
        }
        sinks = {name: file.write for name, file in aside.items()}
        indexer = Indexer(source.program, source.head, source.namespace, sinks, source.erasure() is not None)
        writer.write(files.EVENTS, _events(source, indexer))
        writer.write(files.RECORDS, _records(source, indexer, results))
        for name, file in aside.items():
            file.seek(0)
            writer.write(name, chunks_of(file))
    writer.write(files.VALUES, (encode_lines([line]) for line in source.values(indexer.blobs)))
    manifest = indexer.manifest(source.run_id, results[0])
    return writer.finish(msgspec.structs.replace(manifest, erased=source.erasure()))


def _write_documents(source: BundleSource, writer: BundleWriter) -> None:
    document, *children = source.documents()
    writer.write(files.DOCUMENT, [document])
    writer.write(files.SUBWORKFLOWS, [encode_lines(SubworkflowLine(*one) for one in enumerate(children, 1))])


def _events(source: BundleSource, indexer: Indexer) -> Iterator[bytes]:
    for batch in source.events():
        indexer.add_events(batch)
        yield encode_lines(batch)


def _records(source: BundleSource, indexer: Indexer, results: list[RunResult]) -> Iterator[bytes]:
    for batch in source.records():
        indexer.add_records(batch)
        results += [msgspec.json.decode(line.value, type=RunResult) for line in batch if line.field == RESULT]
        yield encode_lines(batch)
