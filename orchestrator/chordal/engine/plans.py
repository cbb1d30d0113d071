"""Plans in the ledger. A run keeps the one it started with, so workers need no files."""

import zlib
from functools import cached_property
from typing import NamedTuple

import msgspec

from chordal.rules.graph_index import Program
from chordal_shared import identities
from chordal_shared.errors import Fault, Refused, Unavailable
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import PlanGone
from chordal_shared.model.plan import PLAN_FORMAT, Plan
from chordal_shared.policy import Policy, check_effects, load_policy

_KEPT_PLANS = 64


class OtherPlanFormat(Unavailable):
    """Another version of Chordal wrote the plan, and only its workers can run it."""

    code = "CH-1004"


class _Versioned(msgspec.Struct):
    format: int


class PackedPlan(NamedTuple):
    key: str
    plan: bytes
    documents: bytes

    @classmethod
    def of(cls, plan: Plan, documents: tuple[bytes, ...]) -> "PackedPlan":
        texts = msgspec.json.encode(plan), msgspec.msgpack.encode(documents)
        key = identities.digest(b"".join(texts))[-32:]
        return cls(key, zlib.compress(texts[0], 1), zlib.compress(texts[1], 1))


def decode_plan(text: bytes) -> Plan:
    version = msgspec.json.decode(text, type=_Versioned).format
    if version != PLAN_FORMAT:
        message = f"the plan has format {version}, and this version of Chordal reads format {PLAN_FORMAT}"
        raise OtherPlanFormat(message)
    return msgspec.json.decode(text, type=Plan)


class Plans:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._programs: dict[str, Program] = {}
        self._refusals: dict[str, Fault | None] = {}

    def program(self, key: str) -> Program:
        return self._programs.get(key) or self.remember(key, Program(decode_plan(self.text(key))))

    def remember(self, key: str, program: Program) -> Program:
        if len(self._programs) >= _KEPT_PLANS:
            self._programs, self._refusals = {}, {}
        self._programs[key] = program
        return program

    def refusal(self, key: str) -> Fault | None:
        """Why this process must not run the plan's steps, whoever submitted it."""
        settings = self._ledger.settings
        if (settings.require_signatures or settings.policy) and key not in self._refusals:
            try:
                self._check(key)
                self._refusals[key] = None
            except Refused as error:
                self._refusals[key] = Fault(error.code, error.message)
        return self._refusals.get(key)

    def text(self, key: str) -> bytes:
        return self._read(key, "plan")

    def documents(self, key: str) -> list[bytes]:
        """The source of each of the plan's graphs."""
        return msgspec.msgpack.decode(self._read(key, "documents"), type=list[bytes])

    def upload(self, packed: PackedPlan) -> None:
        key = self._ledger.keys.plan(packed.key)
        self._ledger.connection.call("HSET", key, "plan", packed.plan, "documents", packed.documents)

    @cached_property
    def _policy(self) -> Policy:
        return load_policy(self._ledger.settings)

    def _check(self, key: str) -> None:
        settings = self._ledger.settings
        if settings.require_signatures:
            from chordal.language.document.signing import check_signature, read_trusted_keys

            for document in self.documents(key):
                check_signature(document, read_trusted_keys(settings.trusted_keys), True)
        check_effects(self.program(key).plan, self._policy)

    def _read(self, key: str, field: str) -> bytes:
        packed = self._ledger.connection.call("HGET", self._ledger.keys.plan(key), field, binary=True)
        if packed is None:
            raise PlanGone(key)
        return zlib.decompress(packed)
