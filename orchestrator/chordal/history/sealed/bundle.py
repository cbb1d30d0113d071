"""Reads a bundle's files, from a folder or from its one archive in the store."""

import hashlib
import io
import os
import re
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO, TypeVar

import msgspec

from chordal.history.sealed import format as files
from chordal.history.sealed.format import Damaged, FileDigest, Manifest, RecordLine
from chordal_shared import identities
from chordal_shared.errors import ChordalError, NotFound
from chordal_shared.model.fields import HEAD
from chordal_shared.model.records import Head
from chordal_shared.store.store import Store

T = TypeVar("T")

RUNS = "runs"
SUPERSEDED = "superseded"
"""The store's folder for bundles whose root was needed for another run of the same id."""
CHUNK = 256 * 1024
IN_MEMORY = 1024 * 1024
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, UnicodeError)


class _ManifestVersion(msgspec.Struct):
    format: int


class OtherFormat(ChordalError):
    """A bundle in a format that this version does not read."""

    code = "CH-5002"


class FileHasher:
    """Works out a file's digest and size from its chunks."""

    def __init__(self, chunks: Iterable[bytes] = ()) -> None:
        self._hash, self._bytes = hashlib.sha256(), 0
        for chunk in chunks:
            self.add(chunk)

    def add(self, chunk: bytes) -> None:
        self._hash.update(chunk)
        self._bytes += len(chunk)

    @property
    def file(self) -> FileDigest:
        return FileDigest("sha256:" + self._hash.hexdigest(), self._bytes)


def checksum_line(manifest: bytes) -> bytes:
    """Returns the manifest's checksum as `sha256sum` writes it."""
    return f"{hashlib.sha256(manifest).hexdigest()}  {files.MANIFEST}\n".encode()


def archive_path(namespace: str, run_id: str) -> str:
    """Where a run's bundle is in the store."""
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", run_id)[:80]
    return f"{RUNS}/{readable}.{identities.idempotency_key(namespace, run_id)}.zip"


def is_folder(source: str | os.PathLike[str]) -> bool:
    """Whether a folder is meant: by any path object, and by text that names one with a bundle's files."""
    names = (files.MANIFEST, files.CHECKSUM, *files.CONTENTS) if source else ()
    return not isinstance(source, str) or any(os.path.lexists(os.path.join(source, name)) for name in names)


def superseded_path(path: str, ended: float) -> str:
    """Where the bundle at `path` goes, of a run that ended then, if another run of its id needs the place."""
    return f"{SUPERSEDED}/{ended:.3f}-{path.rpartition('/')[2]}"


def superseded_paths(store: Store, path: str) -> list[str]:
    """Where the bundles are that were once at `path`."""
    return [old for old in store.list(SUPERSEDED) if was_at(old, path)]


def was_at(superseded: str, path: str) -> bool:
    return superseded.startswith(SUPERSEDED) and superseded.endswith("-" + path.rpartition("/")[2])


def chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.read, CHUNK), b"")


class Bundle:
    """A bundle's files. `store` has the large values that the bundle only names."""

    def __init__(self, root: Path | zipfile.ZipFile, where: str, store: Store | None = None) -> None:
        self._root, self.where, self.store = root, where, store

    @classmethod
    def in_folder(cls, folder: str | os.PathLike[str]) -> "Bundle":
        if not Path(folder).is_dir():
            raise NotFound(f"{os.fspath(folder)} is not a folder")
        return cls(Path(folder), os.fspath(folder))

    @classmethod
    def in_store(cls, store: Store, path: str) -> "Bundle":
        """Opens the archive at `path`. Raises `Missing`."""
        return cls.in_archive(store.open_read(path), path, store)

    @classmethod
    def in_archive(cls, file: IO[bytes], where: str, store: Store | None = None) -> "Bundle":
        """Opens an archive, and takes the file over. A small one is closed at once, to spare descriptors."""
        file.seek(0)
        if os.fstat(file.fileno()).st_size <= IN_MEMORY:
            with file as small:
                file = io.BytesIO(small.read())
        try:
            bundle = cls(zipfile.ZipFile(file), where, store)
        except (*_ARCHIVE_ERRORS, OSError, ValueError) as error:
            file.close()
            raise Damaged(f"the bundle {where} is damaged: {error}") from None
        weakref.finalize(bundle, file.close)
        return bundle

    @cached_property
    def manifest(self) -> Manifest:
        text = self.read(files.MANIFEST)
        version = decoded(files.MANIFEST, text, _ManifestVersion).format
        if version != files.BUNDLE_FORMAT:
            readable = f"this version of Chordal reads {files.BUNDLE_FORMAT}"
            raise OtherFormat(f"{files.MANIFEST} has bundle format {version}, and {readable}")
        return decoded(files.MANIFEST, text, Manifest)

    @cached_property
    def identity(self) -> str | None:
        """The digest of the plan and inputs that its run was submitted with."""
        heads = (line.value for line in self.lines(files.RECORDS, RecordLine) if line.field == HEAD)
        return next((decoded(files.RECORDS, bytes(text), Head).identity for text in heads), None)

    def names(self) -> list[str]:
        root = self._root
        return sorted(os.listdir(root) if isinstance(root, Path) else root.namelist())

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        root = self._root
        if name in files.OPTIONAL and name not in self.manifest.files:
            yield io.BytesIO()
            return
        if not ((root / name).is_file() if isinstance(root, Path) else name in root.namelist()):
            raise Damaged(f"{name} is missing from the bundle {self.where}")
        try:
            with (root / name).open("rb") if isinstance(root, Path) else root.open(name) as file:
                yield file
        except _ARCHIVE_ERRORS as error:
            raise Damaged(f"{name} in the bundle {self.where} is damaged: {error}") from None

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def chunks(self, name: str) -> Iterator[bytes]:
        with self.open(name) as file:
            yield from chunks_of(file)

    def check(self, name: str) -> None:
        """Raises `Damaged` unless the file has the digest and size that the manifest lists."""
        listed = self.manifest.files.get(name)
        if listed is None and name in files.OPTIONAL and name not in self.names():
            return
        found = FileHasher(self.chunks(name)).file
        if listed is None:
            raise Damaged(f"{name} is not listed in {files.MANIFEST}")
        if found != listed:
            raise Damaged(f"{name} does not match its digest and size in {files.MANIFEST}")

    def require_intact(self) -> None:
        """Checks every digest. Copying or rewriting a damaged bundle would give the damage a fresh one."""
        if checksum_line(self.read(files.MANIFEST)) != self.read(files.CHECKSUM):
            raise Damaged(f"{files.MANIFEST} does not match {files.CHECKSUM}")
        for name in files.CONTENTS:
            self.check(name)

    def batches(self, name: str, kind: type[T]) -> Iterator[list[T]]:
        """Decodes a file of JSON lines, a chunk at a time."""
        decoder = msgspec.json.Decoder(kind)
        with self.open(name) as file:
            while chunk := file.read(CHUNK):
                with reading(name):
                    batch = decoder.decode_lines(chunk + file.readline())
                yield batch

    def lines(self, name: str, kind: type[T]) -> Iterator[T]:
        for batch in self.batches(name, kind):
            yield from batch

    def seekable(self, name: str, owner: object) -> IO[bytes]:
        """Returns a private copy of a file, which is closed when `owner` is collected."""
        copy = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        weakref.finalize(owner, copy.close)
        with self.open(name) as file:
            shutil.copyfileobj(file, copy, CHUNK)
        copy.seek(0)
        return copy


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns a failure to decode the named file into `Damaged`."""
    try:
        yield
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Damaged(f"{name} cannot be read: {error}") from None


def decoded(name: str, text: bytes, kind: type[T]) -> T:
    with reading(name):
        return msgspec.json.decode(text, type=kind)
