"""Reads what a caller gives as a document."""

import os
from typing import Protocol

from chordal_shared.errors import ChordalError


class Buildable(Protocol):
    def to_bytes(self) -> bytes: ...


Document = str | os.PathLike[str] | bytes | Buildable


def read_document(document: Document, most_bytes: int) -> tuple[bytes, str | None]:
    """The source and its location. One byte past the limit is read, for the validator to refuse."""
    if isinstance(document, bytes | bytearray | memoryview):
        return bytes(document), None
    if not isinstance(document, str | os.PathLike):
        if not hasattr(document, "to_bytes") or isinstance(document, int):
            raise ChordalError(f"a document is a path, bytes or a Workflow, not {type(document).__name__}")
        return document.to_bytes(), None
    path = os.fspath(document)
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            return file.read(min(size or most_bytes, most_bytes) + 1), path
    except (OSError, ValueError) as error:
        if path.lstrip().startswith("<"):
            raise ChordalError("a str names a file; give the text of a document as bytes") from None
        raise ChordalError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
