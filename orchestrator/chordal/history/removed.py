"""Reads a run whose bundle `chordal gc` has removed. Only its summary is left."""

from collections.abc import Sequence
from functools import cached_property
from typing import NoReturn

import msgspec

from chordal.history.view import RunView
from chordal.rules.graph_index import Program
from chordal_shared.errors import NotFound
from chordal_shared.model.fields import HEAD, RESULT
from chordal_shared.model.plan import PLAN_FORMAT, Graph, Plan
from chordal_shared.model.records import Head, RunResult, Sealed


class RemovedView(RunView):
    """Has the outcome and a plan with no nodes. Asking for more raises `NotFound`."""

    evidence = "removed"

    def __init__(self, run_id: str, summary: Sealed) -> None:
        super().__init__(run_id)
        self._summary = summary

    @cached_property
    def program(self) -> Program:
        return Program(Plan(PLAN_FORMAT, (Graph(self._summary.workflow, {}, ()),), "", ""))

    def plan_text(self) -> bytes:
        return msgspec.json.encode(self.program.plan)

    def times(self) -> tuple[None, None]:
        return None, None

    def stored_fields(self, names: Sequence[str]) -> list[str | None]:
        summary = self._summary
        known = {
            RESULT: RunResult(summary.outcome, failed_items=summary.failed_items),
            HEAD: Head(summary.workflow, "", summary.identity, self.id, by=summary.by),
        }
        return [msgspec.json.encode(known[name]).decode() if name in known else None for name in names]

    def refuse(self, *_: object, **__: object) -> NoReturn:
        message = f"run {self.id!r} {self._summary.outcome}, and `chordal gc` has since removed its evidence"
        raise NotFound(message, code="CH-5005")

    documents = all_stored_fields = events = blob = refuse
