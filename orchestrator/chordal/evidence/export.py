"""Writes a bundle out as a folder that stands alone."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import IO

from chordal.evidence.writer import Writer
from chordal.history.sealed.bundle import Bundle
from chordal.history.sealed.format import (
    CONTENTS,
    EVENTS,
    RECORDS,
    VALUES,
    EventLine,
    Manifest,
    RecordLine,
    ValueLine,
)
from chordal.history.sealed.values import collect_blobs
from chordal.history.sealed.view import value_text
from chordal_shared.errors import ChordalError, Refused
from chordal_shared.store.folder import make_folder, sync_file, sync_folder


def export_bundle(
    bundle: Bundle, manifest: Manifest, folder: Path, sign: Callable[[bytes], bytes] | None
) -> Manifest:
    """`manifest` is the bundle's own, with what has been learnt since. If this fails it leaves nothing."""
    made: list[Path] = []

    @contextmanager
    def create(name: str) -> Iterator[IO[bytes]]:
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
        writer = Writer(create)
        for name in CONTENTS:
            writer.write(name, _with_large_values(bundle) if name == VALUES else bundle.chunks(name))
        manifest = writer.finish(manifest, sign)
        sync_folder(folder)
        return manifest
    except BaseException as error:
        with suppress(OSError):
            for path in made:
                path.unlink()
            if not existed:
                folder.rmdir()
        if isinstance(error, OSError):
            raise ChordalError(
                f"cannot write the bundle to {folder}: {error.strerror}", code="CH-5006"
            ) from None
        raise


def _with_large_values(bundle: Bundle) -> Iterator[bytes]:
    """A line may name a value that never was, because a note looked like a reference to one."""
    referred_to = cache(partial(_referred_to, bundle))
    for line in bundle.lines(VALUES, ValueLine):
        if line.value or line.digest in referred_to():
            yield from (b'{"digest":"%b","value":' % line.digest.encode(), value_text(bundle, line), b"}\n")


def _referred_to(bundle: Bundle) -> set[str]:
    details = (line.detail for line in bundle.lines(EVENTS, EventLine) if line.event != "facts")
    digests: set[str] = set()
    for text in chain(details, (line.value for line in bundle.lines(RECORDS, RecordLine))):
        collect_blobs(text, digests)
    return digests
