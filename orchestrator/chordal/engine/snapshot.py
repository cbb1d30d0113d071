"""What one process remembers of a run: the snapshot that the rules read."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from chordal.engine.blobs import Blobs, Lost
from chordal.engine.dispatch.local_queues import serving
from chordal.engine.plans import Plans
from chordal.rules.graph_index import Program
from chordal_shared.errors import Fault
from chordal_shared.ledger import assignments, runs, slots
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.workers import live_workers
from chordal_shared.ledger.write import PlanGone, RunGone
from chordal_shared.model.cache_hits import CacheFinder
from chordal_shared.model.fields import HEAD, SHARED_MARK
from chordal_shared.model.records import Head

T = TypeVar("T")

_MOST_FIELDS = 20_000
_FIRST_LOOK = 64
_decode_head = msgspec.json.Decoder(Head).decode


class RunSnapshot:
    """A run's fields as last read or written here. The empty run id stands for the fleet."""

    def __init__(self, run_id: str, ledger: Ledger, plans: Plans, blobs: Blobs) -> None:
        self.id = run_id
        self.epoch, self.term = ledger.epoch, ledger.term
        self.settings = ledger.settings
        self.texts: dict[str, str] = {}
        self.records: dict[str, Any] = {}
        self.cache: CacheFinder | None = None
        """Set by a slot that has been given some of the run's work."""
        self.lock = threading.RLock()
        self._ledger, self._plans, self._blobs = ledger, plans, blobs

    @cached_property
    def head(self) -> Head:
        if not self.texts.get(HEAD):
            self.refresh((HEAD,))
        if not self.texts[HEAD]:
            raise RunGone(self.id)
        return _decode_head(self.texts[HEAD])

    @cached_property
    def program(self) -> Program:
        try:
            return self._plans.program(self.head.plan)
        except PlanGone:
            if self.fetch((HEAD,))[0]:
                raise Lost(f"the plan of run {self.id!r} is missing from Redis") from None
            raise RunGone(self.id) from None

    @cached_property
    def refusal(self) -> Fault | None:
        return self._plans.refusal(self.head.plan)

    def fill_in(self, fields: Sequence[str]) -> None:
        """Reads in one go those of the run's own fields that it has never seen."""
        if unseen := [field for field in fields if field not in self.texts]:
            self.refresh(unseen)

    def fetch(self, fields: Sequence[str]) -> list[str]:
        return [text or "" for text in runs.fields(self._ledger, self.id, fields)]

    def refresh(self, fields: Sequence[str]) -> None:
        own = [field for field in fields if field[0] != SHARED_MARK]
        self.learn(own, runs.fields(self._ledger, self.id, own))
        if shared := [field for field in fields if field[0] == SHARED_MARK]:
            self.learn(shared, runs.shared_fields(self._ledger, shared))

    def learn(self, fields: Sequence[str], texts: list[str | None]) -> None:
        for field, text in zip(fields, texts, strict=True):
            if self.texts.get(field) != (text or ""):
                self.texts[field] = text or ""
                self.records.pop(field, None)

    def has_changed(self, reads: Mapping[str, str]) -> bool:
        """Refreshes the fields that a rule read, and says whether any differs. Raises `RunGone`."""
        self.refresh([*reads, HEAD])
        if self.id and not self.texts[HEAD] and reads.get(HEAD) != "":
            raise RunGone(self.id)
        return any(self.texts[field] != text for field, text in reads.items())

    def trim(self) -> None:
        if len(self.texts) > _MOST_FIELDS:
            self.forget()

    def forget(self) -> None:
        self.texts, self.records, self.term = {}, {}, self._ledger.term

    def blob(self, digest: str) -> bytes:
        return self._blobs.require(self.id, digest)

    def remember(self, key: str, compute: Callable[[], T]) -> T:
        return self._blobs.remember(self.id, key, compute)

    def now(self) -> float:
        return self._ledger.now()

    def clock_began(self) -> float:
        return self.term.began

    def gone_at(self, slot: str) -> float | None:
        return slots.gone_at(self._ledger, slot)

    def versions(self, queue: str, step: str) -> dict[str, str]:
        """The version of the step on each live worker that would serve this run from the queue."""
        workers = serving(self._ledger, live_workers(self._ledger), self.id)
        return {
            one.name: one.versions[step] for one in workers if queue in one.queues and step in one.versions
        }

    def has_assignments(self) -> bool:
        return assignments.any_of_run(self._ledger, self.id)

    def seen_alive(self, slot: str) -> bool:
        return slots.seen_alive(self._ledger, slot)


Wanted = Sequence[tuple[RunSnapshot, Sequence[str]]]


def look_ahead(ledger: Ledger, wanted: Wanted) -> set[RunSnapshot]:
    """Gets each run up to date before work on these operations. Returns the small ones, which came whole."""
    whole = set()
    if unseen := [run for run, _ in wanted if not run.texts]:
        with suppress(Exception):  # See `refresh_all`.
            found = runs.some_fields_of_many(ledger, [run.id for run in unseen], _FIRST_LOOK)
            for run, (texts, is_whole) in zip(unseen, found, strict=True):
                run.texts = texts
                if is_whole:
                    whole.add(run)
    refresh_all(ledger, [(run, operations) for run, operations in wanted if run not in whole])
    return whole


def refresh_all(ledger: Ledger, wanted: Wanted) -> None:
    """Refreshes fields of many runs in one round trip.

    It never raises. Whatever next reads a field that failed meets the same error, and lays it to that run.
    """
    with suppress(Exception):
        found = runs.fields_of_many(ledger, [(run.id, fields) for run, fields in wanted])
        for (run, fields), texts in zip(wanted, found, strict=True):
            run.learn(fields, texts)
