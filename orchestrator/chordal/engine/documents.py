"""Turns what a caller submits into a plan, once for each distinct document."""

import logging
import threading
from functools import cached_property
from typing import TYPE_CHECKING

from cachetools import LRUCache

from chordal.engine.plans import PackedPlan
from chordal.engine.sources import Document as Document
from chordal.engine.sources import draft_of, read_document
from chordal.language.expressions.formulas import formula_of
from chordal.rules.graph_index import Program
from chordal_shared.model.plan import Node, Plan
from chordal_shared.settings import Settings

if TYPE_CHECKING:
    from chordal.authoring.mistakes import Draft
    from chordal.authoring.typed.compiled import Compiled
    from chordal.language.validation.analysis import Check

_KEPT_DOCUMENTS = 64
_LOGGED_WARNINGS = 10

log = logging.getLogger("chordal.documents")


class Prepared:
    """A document that is ready to be submitted: its plan, in each of the forms that are needed."""

    def __init__(self, plan: Plan, documents: tuple[bytes, ...], warnings: tuple[str, ...] = ()) -> None:
        self.plan, self.documents, self.warnings = plan, documents, warnings
        self.program = Program(plan)
        self.packed = PackedPlan.of(plan, documents)
        self.types: Compiled | None = None
        """Those of a typed workflow."""
        self.admitted_until = 0.0
        self.has_warned = False

    @cached_property
    def working_nodes(self) -> list[Node]:
        nodes = (node for graph in self.plan.graphs for node in graph.nodes.values())
        return [
            node
            for node in nodes
            if node.impl or (node.type in ("task", "transform") and not formula_of(node))
        ]


class Documents:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._prepared: LRUCache[tuple[bytes, str | None, Draft | None], Prepared] = LRUCache(_KEPT_DOCUMENTS)
        self._lock = threading.Lock()

    def prepare(self, document: Document | Prepared, *, logs: bool = True) -> Prepared:
        """Plans the document, and logs its warnings unless it has been seen lately."""
        if isinstance(document, Prepared):
            return document
        if (draft := draft_of(document)) is not None:
            prepared = self.prepare_source(draft.source, None, draft)
        else:
            prepared = self.prepare_source(*read_document(document, self._settings.max_document_bytes))
        if logs and not prepared.has_warned:
            prepared.has_warned = True
            for warning in prepared.warnings[:_LOGGED_WARNINGS]:
                log.warning("%s", warning)
        return prepared

    def prepare_source(self, source: bytes, location: str | None, draft: "Draft | None" = None) -> Prepared:
        key = source, location, draft
        with self._lock:
            prepared = self._prepared.get(key)
        if prepared is None:
            prepared = self._plan_draft(draft) if draft else self._plan(source, location, None)
            # A subworkflow's file may change while its parent's does not.
            if prepared.types or not any(node.subworkflow for node in prepared.plan.graphs[0].nodes.values()):
                with self._lock:
                    self._prepared[key] = prepared
        return prepared

    def _plan_draft(self, draft: "Draft") -> Prepared:
        from chordal.language.document.limits import DocumentLimits

        planned = draft.plan(DocumentLimits.of(self._settings))
        prepared = Prepared(planned.plan, planned.documents, tuple(map(str, planned.warnings)))
        prepared.types = draft.types
        return prepared

    def _plan(self, source: bytes, location: str | None, check: "Check | None") -> Prepared:
        """Plans with subworkflows read from their files and URLs. The API overrides it, to read none."""
        from chordal.language.document.limits import DocumentLimits
        from chordal.language.planning.planner import plan_document

        planned = plan_document(
            source, location=location, limits=DocumentLimits.of(self._settings), check=check
        )
        return Prepared(planned.plan, planned.documents, tuple(map(str, planned.warnings)))
