"""Reads a run that is still in Redis."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import msgspec

from chordal.engine.engine import Engine
from chordal.history.view import RunView
from chordal.rules.graph_index import Program
from chordal_shared.errors import Unavailable
from chordal_shared.ledger import live_logs, runs
from chordal_shared.ledger.write import PlanGone, RunGone
from chordal_shared.model.events import EventLine, decode_entries
from chordal_shared.model.fields import HEAD
from chordal_shared.model.logs import Log
from chordal_shared.model.records import Head


class LiveView(RunView):
    """Each read raises `RunGone` once the run has left Redis. `fields` are all that it has, if just read."""

    def __init__(self, engine: Engine, run_id: str, fields: dict[str, str] | None = None) -> None:
        super().__init__(run_id)
        self._engine = engine
        self._ledger = engine.ledger
        self._fields = fields
        self._head_text = fields[HEAD] if fields else ""

    @cached_property
    def head(self) -> Head:
        """It never changes, and comes with every read of fields."""
        if not self._head_text:
            self._require_live()
        return msgspec.json.decode(self._head_text, type=Head)

    @cached_property
    def program(self) -> Program:
        with self._reading_plan():
            return self._engine.plans.program(self.head.plan)

    def plan_text(self) -> bytes:
        with self._reading_plan():
            return self._engine.plans.text(self.head.plan)

    def documents(self) -> list[bytes]:
        with self._reading_plan():
            return self._engine.plans.documents(self.head.plan)

    def times(self) -> tuple[float | None, float | None]:
        times = runs.times(self._ledger, self.id)
        self._require_live()
        return times

    def stored_fields(self, names: Sequence[str]) -> list[str | None]:
        return list(map(self._fields.get, names)) if self._fields else self._read_fields(names)

    def _read_fields(self, names: Sequence[str]) -> list[str | None]:
        *texts, head = runs.fields(self._ledger, self.id, [*names, HEAD])
        if head is None:
            raise RunGone(self.id)
        self._head_text = head
        return texts

    def all_stored_fields(self) -> Iterator[tuple[str, str]]:
        if self._fields:
            yield from self._fields.items()
            return
        for name, text in runs.all_fields(self._ledger, self.id):
            yield name.decode(), text.decode()
        self._require_live()

    def events(self, start: int = 0, mentioning: str = "") -> Iterator[EventLine]:
        quoted = msgspec.json.encode(mentioning)[1:-1]
        for number, entry in enumerate(runs.log(self._ledger, self.id, start), start):
            if quoted in entry:
                yield from decode_entries([(number, entry)])
        self._require_live()

    def latest_events(self, writes: int) -> tuple[float, list[EventLine]]:
        start = max(runs.log_length(self._ledger, self.id) - writes, 0)
        entries = runs.log_entries(self._ledger, self.id, start, writes)
        return self._ledger.now(), decode_entries(enumerate(entries, start))

    def live_logs(self) -> list[Log]:
        return [msgspec.json.decode(text, type=Log) for text in live_logs.read(self._ledger, self.id)]

    def blob(self, digest: str) -> bytes:
        try:
            return self._engine.blobs.get(self.id, digest)
        except Unavailable:
            self._require_live()
            raise

    def _require_live(self) -> None:
        """Raises if the run has been sealed meanwhile, which makes a read come up short and not fail."""
        self._read_fields(())

    @contextmanager
    def _reading_plan(self) -> Iterator[None]:
        try:
            yield
        except PlanGone:
            raise RunGone(self.id) from None
