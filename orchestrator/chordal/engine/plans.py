"""Plans in the ledger. A run keeps the one it started with, so workers need no files."""

import threading
import zlib
from functools import cached_property, lru_cache
from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from chordal.rules.graph_index import Program
from chordal_shared import identities
from chordal_shared.errors import Fault, Refused, Unavailable
from chordal_shared.ledger import plans
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.plan import PLAN_FORMAT, Plan
from chordal_shared.policy import Policy, check_effects, load_policy

_KEPT_PLANS = 64


class OtherPlanFormat(Unavailable):
    """Another version of Chordal wrote the plan, and only its workers can run it."""

    code = "CH-1004"


class _Versioned(msgspec.Struct):
    format: int


class PackedPlan(NamedTuple):
    """A plan and its documents as the ledger keeps them: compressed, under a digest of both."""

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
    """Reads plans by key, and remembers the latest."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._programs: LRUCache[str, Program] = LRUCache(_KEPT_PLANS)
        self._lock = threading.Lock()
        self.refusal = lru_cache(_KEPT_PLANS)(self._refusal)

    def program(self, key: str) -> Program:
        with self._lock:
            known = self._programs.get(key)
        return known or self.remember(key, Program(decode_plan(self.text(key))))

    def remember(self, key: str, program: Program) -> Program:
        with self._lock:
            self._programs[key] = program
        return program

    def text(self, key: str) -> bytes:
        return zlib.decompress(plans.read(self._ledger, key))

    def documents(self, key: str) -> list[bytes]:
        """The source of each of the plan's graphs."""
        packed = plans.read(self._ledger, key, "documents")
        return msgspec.msgpack.decode(zlib.decompress(packed), type=list[bytes])

    def upload(self, packed: PackedPlan) -> None:
        plans.upload(self._ledger, *packed)

    @cached_property
    def _policy(self) -> Policy:
        return load_policy(self._ledger.settings)

    def _refusal(self, key: str) -> Fault | None:
        """Why this process must not run the plan's steps, whoever submitted it."""
        settings = self._ledger.settings
        try:
            if settings.require_signatures:
                from chordal.language.document.signing import check_signature, read_trusted_keys

                for document in self.documents(key):
                    check_signature(document, read_trusted_keys(settings.trusted_keys), True)
            if settings.require_signatures or settings.policy:
                check_effects(self.program(key).plan, self._policy)
        except Refused as error:
            return Fault(error.code, error.message)
        return None
