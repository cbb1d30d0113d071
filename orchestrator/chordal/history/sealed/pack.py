"""A pack: one archive in the store for many small runs. `docs/reference/bundle-format.md` describes it.

It keeps each run's records, log and values as Redis had them, and each plan once. A run's bundle is derived
from those when it is asked for, so sealing decodes next to nothing.
"""

import secrets
import time
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import IO

import msgspec
from msgspec import Raw

from chordal.engine.plans import decode_plan
from chordal.history.sealed.bundle import Bundle, OtherFormat, decoded, reading
from chordal.history.sealed.format import Damaged
from chordal.history.view import RunView
from chordal.rules.graph_index import Program
from chordal_shared import identities
from chordal_shared.model.events import EventLine, decode_entries
from chordal_shared.model.records import EvidenceState, Record
from chordal_shared.store.store import Missing, Store

PACKS = "packs"
PACK_FORMAT = 1
_INDEX = "index.json"
_RUNS_IN_A_BLOCK = 32
_KEPT_BLOCKS = 16


class PackEntry(Record, frozen=True):
    """A run, as a pack's index lists it."""

    run: str
    workflow: str
    outcome: str
    submitted: float
    ended: float
    plan: str
    may_refer: bool = False
    """Whether it may name another run, or anything in the store. If not, `gc` need not read it."""


class PackedRun(msgspec.Struct, omit_defaults=True, gc=False):
    """A line of a block."""

    run: str
    records: dict[str, Raw]
    log: list[Raw]
    values: dict[str, Raw] = {}


class _Index(msgspec.Struct, gc=False):
    format: int
    namespace: str = ""
    runs: list[PackEntry] = []
    files: dict[str, str] = {}


class _Versioned(msgspec.Struct):
    format: int


decode_run = msgspec.json.Decoder(PackedRun).decode


def new_pack_name() -> str:
    """A name that no other pack has. Names sort by age."""
    return f"{int(time.time()):08x}{secrets.token_hex(5)}"


def pack_path(name: str) -> str:
    return f"{PACKS}/{name}.zip"


def pack_name(path: str) -> str:
    return path.removeprefix(f"{PACKS}/").removesuffix(".zip")


def write_pack(
    file: IO[bytes],
    namespace: str,
    runs: Sequence[tuple[PackEntry, bytes]],
    plans: Mapping[str, tuple[bytes, list[bytes]]],
) -> None:
    """`runs` has each run's line, and `plans` the text and the documents of each plan by its key."""
    index = _Index(PACK_FORMAT, namespace, [entry for entry, _ in runs])
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:

        def add(name: str, text: bytes) -> None:
            archive.writestr(name, text)
            index.files[name] = identities.digest(text)

        for key, (plan, documents) in plans.items():
            add(_plan_file(key), plan)
            add(_documents_file(key), msgspec.json.encode(documents))
        for block, first in enumerate(range(0, len(runs), _RUNS_IN_A_BLOCK)):
            lines = [line for _, line in runs[first : first + _RUNS_IN_A_BLOCK]]
            add(_block_file(block), b"\n".join([*lines, b""]))
        archive.writestr(_INDEX, msgspec.json.encode(index))


def _plan_file(key: str) -> str:
    return f"plan-{key}.json"


def _documents_file(key: str) -> str:
    return f"documents-{key}.json"


def _block_file(block: int) -> str:
    return f"runs-{block}.jsonl"


class Pack:
    """A pack as it was when it was opened. Raises `Missing`, `Damaged` or `OtherFormat`."""

    def __init__(self, store: Store, path: str) -> None:
        self.store, self.path = store, path
        archive = Bundle.in_store(store, path)
        text = archive.read(_INDEX)
        if (version := decoded(f"{_INDEX} in {path}", text, _Versioned).format) != PACK_FORMAT:
            raise OtherFormat(
                f"{path} has pack format {version}, and this version of Chordal reads {PACK_FORMAT}"
            )
        index = decoded(f"{_INDEX} in {path}", text, _Index)
        self.namespace, self.entries = index.namespace, index.runs
        self._positions = {entry.run: position for position, entry in enumerate(index.runs)}
        self._read = partial(_read_checked, archive, index.files)
        self._block = lru_cache(_KEPT_BLOCKS)(partial(_read_block, archive, index.files))
        self._programs: dict[str, Program] = {}

    def __contains__(self, run_id: str) -> bool:
        return run_id in self._positions

    def view(self, run_id: str, evidence: EvidenceState = "finalized") -> "PackedView":
        if run_id not in self._positions:
            raise Missing(f"{self.path} does not hold run {run_id!r}")
        position = self._positions[run_id]
        with reading(f"run {run_id!r} in {self.path}"):
            packed = decode_run(self._line(position))
        if packed.run != run_id:
            raise Damaged(f"{self.path} has run {packed.run!r} in place of {run_id!r}")
        return PackedView(self, self.entries[position], packed, evidence)

    def plan_text(self, key: str) -> bytes:
        return self._read(_plan_file(key))

    def documents(self, key: str) -> list[bytes]:
        return decoded(_documents_file(key), self._read(_documents_file(key)), list[bytes])

    def program(self, key: str) -> Program:
        if key not in self._programs:
            with reading(_plan_file(key)):
                self._programs[key] = Program(decode_plan(self.plan_text(key)))
        return self._programs[key]

    def copy_without(self, run_ids: Collection[str], file: IO[bytes]) -> None:
        kept = [(entry, self._line(at)) for at, entry in enumerate(self.entries) if entry.run not in run_ids]
        plans = {key: (self.plan_text(key), self.documents(key)) for key in {entry.plan for entry, _ in kept}}
        write_pack(file, self.namespace, kept, plans)

    def _line(self, position: int) -> bytes:
        block, line = divmod(position, _RUNS_IN_A_BLOCK)
        if line >= len(lines := self._block(block)):
            raise Damaged(f"{_block_file(block)} in {self.path} lacks runs that {_INDEX} lists")
        return lines[line]


def _read_checked(archive: Bundle, digests: dict[str, str], name: str) -> bytes:
    if identities.digest(text := archive.read(name)) != digests.get(name):
        raise Damaged(f"{name} in {archive.where} does not match its digest in {_INDEX}")
    return text


def _read_block(archive: Bundle, digests: dict[str, str], block: int) -> list[bytes]:
    return _read_checked(archive, digests, _block_file(block)).split(b"\n")[:-1]


class PackedView(RunView):
    """A sealed run in a pack."""

    def __init__(self, pack: Pack, entry: PackEntry, packed: PackedRun, evidence: EvidenceState) -> None:
        super().__init__(entry.run)
        self.pack, self.entry, self.packed, self.evidence = pack, entry, packed, evidence

    @cached_property
    def program(self) -> Program:
        return self.pack.program(self.entry.plan)

    def plan_text(self) -> bytes:
        return self.pack.plan_text(self.entry.plan)

    def documents(self) -> list[bytes]:
        return self.pack.documents(self.entry.plan)

    def times(self) -> tuple[float, float]:
        return self.entry.submitted, self.entry.ended

    def stored_fields(self, names: Sequence[str]) -> list[str | None]:
        records = self.packed.records
        return [str(records[name], "utf-8") if name in records else None for name in names]

    def all_stored_fields(self) -> Iterator[tuple[str, str]]:
        return ((name, str(text, "utf-8")) for name, text in self.packed.records.items())

    def events(self, start: int = 0, mentioning: str = "") -> Iterator[EventLine]:
        return iter(decode_entries(enumerate(map(bytes, self.packed.log[start:]), start)))

    def blob(self, digest: str) -> bytes:
        if digest not in self.packed.values:
            return self.pack.store.get_blob(digest)
        if identities.digest(text := bytes(self.packed.values[digest])) != digest:
            raise Damaged(f"{self.pack.path} has something else in place of the value {digest}")
        return text
