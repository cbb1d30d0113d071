"""Reads what a caller gives as a document."""

import os
from typing import TYPE_CHECKING, Any, Protocol, cast

from chordal_shared.errors import ChordalError

if TYPE_CHECKING:
    from chordal.authoring.mistakes import Draft


class Buildable(Protocol):
    def to_bytes(self) -> bytes: ...


class Drafted(Protocol):
    def draft(self) -> "Draft": ...


class Submitted(Protocol):
    """A step or a Celery task, which can be run by itself."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


Document = str | os.PathLike[str] | bytes | Buildable | Drafted | Submitted


def draft_of(document: object) -> "Draft | None":
    """What a workflow written in Python comes to, or a step by itself. None for any other document."""
    if hasattr(document, "draft"):
        draft: Draft = document.draft()
        return draft
    if not callable(document):
        return None
    from chordal.authoring.typed.flows import flow_of

    flow = flow_of(document)
    return flow.draft() if flow else None


def read_document(document: Document, most_bytes: int) -> tuple[bytes, str | None]:
    """The source and its location. One byte past the limit is read, for the validator to refuse."""
    if isinstance(document, bytes | bytearray | memoryview):
        return bytes(document), None
    if not isinstance(document, str | os.PathLike):
        if (draft := draft_of(document)) is not None:
            return draft.source, None
        if not hasattr(document, "to_bytes") or isinstance(document, int):
            raise ChordalError(f"a document is a path, bytes or a Workflow, not {type(document).__name__}")
        return cast(Buildable, document).to_bytes(), None
    path = os.fspath(document)
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            return file.read(min(size or most_bytes, most_bytes) + 1), path
    except (OSError, ValueError) as error:
        if path.lstrip().startswith("<"):
            raise ChordalError("a str names a file; give the text of a document as bytes") from None
        raise ChordalError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
