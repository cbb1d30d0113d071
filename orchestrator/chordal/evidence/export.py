"""Writes a bundle out as a folder that stands alone."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import IO

from chordal.evidence.stored_files import contents_of, genuine_among, refs_of
from chordal.evidence.writer import BundleWriter
from chordal.history.sealed import format as files
from chordal.history.sealed.bundle import Bundle, FileHasher, chunks_of
from chordal.history.sealed.format import Damaged, Manifest, RecordLine, ValueLine
from chordal.history.sealed.view import value_text
from chordal.history.user_data import blobs_in, layout_of_event, layout_of_field
from chordal_shared.errors import ChordalError, Refused
from chordal_shared.model.events import EventLine, FactsEvent
from chordal_shared.store.files import FileStore, file_path
from chordal_shared.store.folder import make_folder, sync_file, sync_folder


def export_bundle(
    bundle: Bundle, manifest: Manifest, folder: Path, sign: Callable[[bytes], bytes] | None
) -> Manifest:
    """Copies the bundle, with its large values and stored files, and leaves nothing behind if that fails.

    `manifest` is the bundle's own, with what has been learnt since it was sealed.
    """
    made: list[Path] = []

    @contextmanager
    def create(name: str) -> Iterator[IO[bytes]]:
        if not (folder / name).parent.exists():
            make_folder((folder / name).parent)
        with (folder / name).open("xb") as file:
            made.append(folder / name)
            yield file
            file.flush()
            sync_file(file.fileno())

    existed = os.path.lexists(folder)
    try:
        if existed and (not folder.is_dir() or any(folder.iterdir())):
            raise Refused(f"{folder} already exists, and is not an empty folder", code="CH-5006")
        bundle.require_intact()
        make_folder(folder)
        manifest = write_export(bundle, manifest, BundleWriter(create), sign)
        if (folder / files.STORED).exists():
            sync_folder(folder / files.STORED)
        sync_folder(folder)
        return manifest
    except BaseException as error:
        with suppress(OSError):
            for path in made:
                path.unlink()
            with suppress(FileNotFoundError):
                if made:
                    (folder / files.STORED).rmdir()
            if not existed:
                folder.rmdir()
        if isinstance(error, OSError):
            message = f"cannot write the bundle to {folder}: {error.strerror}"
            raise ChordalError(message, code="CH-5006") from None
        raise


def write_export(
    bundle: Bundle, manifest: Manifest, writer: BundleWriter, sign: Callable[[bytes], bytes] | None = None
) -> Manifest:
    """Writes each file of the export of a bundle that is known to be intact."""
    for name in files.CONTENTS:
        writer.write(name, _with_large_values(bundle) if name == files.VALUES else bundle.chunks(name))
    if bundle.store is not None:
        _add_stored_files(bundle, FileStore(bundle.store), writer)
    return writer.finish(manifest, sign)


def _add_stored_files(bundle: Bundle, store: FileStore, writer: BundleWriter) -> None:
    contents = contents_of(genuine_among(refs_of(bundle), bundle.store), store)
    for digest, ref in sorted(contents.items()):
        name = files.stored_name(digest)
        with store.open(ref) as stream:
            writer.write(name, chunks_of(stream))
        if writer.files.get(name, FileHasher().file).digest != digest:
            raise Damaged(f"the {ref.kind} {ref.name!r} is damaged in the store: see {file_path(digest)}")


def _with_large_values(bundle: Bundle) -> Iterator[bytes]:
    """Fills in the values from the store. A line that a note passed off as a reference is left out."""
    referred_to = cache(partial(_referred_to, bundle))
    for line in bundle.lines(files.VALUES, ValueLine):
        if line.value or line.digest in referred_to():
            yield from (b'{"digest":"%b","value":' % line.digest.encode(), value_text(bundle, line), b"}\n")


def _referred_to(bundle: Bundle) -> set[str]:
    digests: set[str] = set()
    for event in bundle.lines(files.EVENTS, EventLine):
        if event.event != FactsEvent.NAME:
            digests |= blobs_in(event.detail, layout_of_event(event))
    for record in bundle.lines(files.RECORDS, RecordLine):
        digests |= blobs_in(record.value, layout_of_field(record.field))
    return digests
