"""A run that is still in Redis. Each read raises `RunGone` once it is not."""

from collections.abc import Iterator, Sequence

from chordal.engine.engine import Engine
from chordal.history.view import RunView
from chordal.rules.graph_index import Program
from chordal_shared.errors import Unavailable
from chordal_shared.ledger.write import PlanGone, RunGone
from chordal_shared.model.records import HEAD

_FIELDS_AT_ONCE = 2000
_ENTRIES_AT_ONCE = 200


class LiveView(RunView):
    def __init__(self, engine: Engine, run_id: str) -> None:
        super().__init__(run_id)
        self.engine = engine
        self._ledger = engine.ledger
        self._key = engine.ledger.keys.run(run_id)

    @property
    def program(self) -> Program:
        try:
            return self.engine.plans.program(self.head.plan)
        except PlanGone:
            raise RunGone(self.id) from None

    def fields(self, names: Sequence[str]) -> list[str | None]:
        *texts, head = self._ledger.fields(self._key, [*names, HEAD])
        if head is None:
            raise RunGone(self.id)
        return texts

    def all_fields(self) -> Iterator[tuple[str, str]]:
        cursor = None
        while cursor != "0":
            cursor, flat = self._ledger.connection.call(
                "HSCAN", self._key, cursor or 0, "COUNT", _FIELDS_AT_ONCE
            )
            yield from zip(flat[::2], flat[1::2], strict=True)
        self.fields(())

    def log(self, start: int = 0) -> Iterator[str]:
        key = self._ledger.keys.log(self.id)
        while entries := self._ledger.connection.call("LRANGE", key, start, start + _ENTRIES_AT_ONCE - 1):
            yield from entries
            start += len(entries)
        self.fields(())

    def blob(self, digest: str) -> bytes:
        try:
            return self.engine.blobs.get(self.id, digest)
        except Unavailable:
            self.fields(())
            raise
