"""What one process remembers of a run: the snapshot that the rules read."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from chordal.engine.blobs import Blobs, Lost
from chordal.engine.plans import Plans
from chordal.rules.graph_index import Program
from chordal_shared.errors import Fault
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import PlanGone, RunGone
from chordal_shared.model.offers import Offer
from chordal_shared.model.records import HEAD, Head

T = TypeVar("T")

_MOST_FIELDS = 20_000
_FIRST_LOOK = 64
_decode_head = msgspec.json.Decoder(Head).decode


class RunSnapshot:
    """The empty run id stands for the fleet, which has only shared fields."""

    def __init__(self, run_id: str, ledger: Ledger, plans: Plans, blobs: Blobs) -> None:
        self.id = run_id
        self.key = ledger.keys.run(run_id)
        self.epoch = ledger.epoch
        self.settings = ledger.settings
        self.texts: dict[str, str] = {}
        self.records: dict[str, Any] = {}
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

    def look_ahead(self, operations: Sequence[str]) -> None:
        """Gets up to date before work on these. A small run comes whole in one read.

        It never raises. The write that follows meets the same error, and lays it to this run.
        """
        with suppress(Exception):
            if not self.texts:
                cursor, flat = self._ledger.connection.call("HSCAN", self.key, 0, "COUNT", _FIRST_LOOK)
                self.texts = dict(zip(flat[::2], flat[1::2], strict=True))
                if cursor == "0":
                    return
            self.refresh(operations)

    def fetch(self, fields: Sequence[str]) -> list[str]:
        return [text or "" for text in self._ledger.fields(self.key, fields)]

    def refresh(self, fields: Sequence[str]) -> None:
        own = [field for field in fields if field[0] != "!"]
        self.learn(dict(zip(own, self.fetch(own), strict=True)))
        if shared := [field for field in fields if field[0] == "!"]:
            texts = self._ledger.fields(self._ledger.keys.shared, shared)
            self.learn({field: text or "" for field, text in zip(shared, texts, strict=True)})

    def learn(self, texts: Mapping[str, str]) -> None:
        for field, text in texts.items():
            if self.texts.get(field) != text:
                self.texts[field] = text
                self.records.pop(field, None)

    def has_changed(self, reads: Mapping[str, str]) -> bool:
        self.refresh([*reads, HEAD])
        if self.id and not self.texts[HEAD] and reads.get(HEAD) != "":
            raise RunGone(self.id)
        return any(self.texts[field] != text for field, text in reads.items())

    def trim(self) -> None:
        if len(self.texts) > _MOST_FIELDS:
            self.forget()

    def forget(self) -> None:
        self.texts, self.records = {}, {}

    def blob(self, digest: str) -> bytes:
        return self._blobs.require(self.id, digest)

    def put_blob(self, text: bytes) -> str:
        return self._blobs.put(self.id, text)

    def remember(self, key: str, compute: Callable[[], T]) -> T:
        return self._blobs.remember(self.id, key, compute)

    def now(self) -> float:
        return self._ledger.now()

    def gone_at(self, slot: str) -> float | None:
        when = self._ledger.connection.call("GET", self._ledger.keys.gone(slot))
        return None if when is None else float(when)

    def is_in_a_hand(self) -> bool:
        """Whether any slot holds some of the run's work. It reads every hand of the fleet."""
        assignments = self._ledger.connection.call("HGETALL", self._ledger.keys.assignments)[1::2]
        return any(msgspec.json.decode(assignment, type=Offer).run == self.id for assignment in assignments)

    def seen_alive(self, slot: str) -> bool:
        keys = self._ledger.keys
        seen, lease = self._ledger.connection.batch(
            [("EXISTS", keys.alive(slot)), ("ZSCORE", keys.leases, slot)]
        )
        return bool(seen) or (lease is not None and float(lease) / 1000 > self.now())
