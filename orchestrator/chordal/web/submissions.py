"""Plans the documents that callers send. Subworkflows come with the request, never from a file or host."""

from collections.abc import Mapping

from typing_extensions import override

from chordal.engine.documents import Documents, Prepared
from chordal.language.document.limits import DocumentLimits
from chordal.language.document.locations import resolve
from chordal.language.planning.planner import plan_document
from chordal.language.validation.analysis import Check
from chordal_shared.errors import Refused
from chordal_shared.settings import Settings

# Relative references start here, so that none of them tells or reaches the server's own folder.
_FOLDER = "/submitted/"


class SentDocuments(Documents):
    def __init__(self, settings: Settings, subworkflows: Mapping[str, str] = {}) -> None:
        super().__init__(settings)
        self._sent = {resolve(href, _FOLDER): text.encode() for href, text in subworkflows.items()}

    @override
    def _plan(self, source: bytes, location: str | None, check: Check | None) -> Prepared:
        limits = DocumentLimits.of(self._settings)
        planned = plan_document(
            source, location=_FOLDER + "document", limits=limits, fetch=self._fetch, check=check
        )
        return Prepared(planned.plan, planned.documents, tuple(map(str, planned.warnings)))

    def _fetch(self, location: str, parent: str | None, most_bytes: int) -> bytes:
        if location not in self._sent:
            raise Refused(
                f"the subworkflow {location.removeprefix(_FOLDER)!r} was not sent. The server reads no file "
                "or URL for a caller, so put its text in `subworkflows`",
                code="CH-1607",
            )
        return self._sent[location]
