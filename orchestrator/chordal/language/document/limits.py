"""How much a document may ask of the reader."""

import msgspec

from chordal_shared.settings import Settings


class DocumentLimits(msgspec.Struct, frozen=True):
    """The largest document to accept. `max_depth` is for elements, expressions, loops and subworkflows."""

    max_document_bytes: int = 64 * 1024 * 1024
    max_nodes: int = 200_000
    max_depth: int = 64

    @classmethod
    def of(cls, settings: Settings) -> "DocumentLimits":
        return cls(settings.max_document_bytes, settings.max_nodes, settings.max_depth)


DEFAULT_LIMITS = DocumentLimits()
