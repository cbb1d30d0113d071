"""Seals many small runs into one pack, and takes runs out of packs again.

Sealing goes as in `sealing`, with one file and one script for hundreds of runs. Each run's summary names its
pack. A pack may also hold a spare copy of a run, if that changed meanwhile or another sealer was first.

`tidy` rewrites a pack in place, without its spare copies and its removed runs. It takes no lock. A run that
it leaves out is never wanted back, so of two rewrites that race, neither loses anything. The later may bring
back what the earlier took out, so each looks again after it has written, until there is nothing to take out.
"""

import io
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Raw

from chordal.engine.engine import Engine
from chordal.evidence.writer import archive_writer, write_bundle
from chordal.history.sealed.bundle import Bundle, OtherFormat, archive_path, superseded_path
from chordal.history.sealed.format import Damaged, Erasure, RecordLine, ValueLine
from chordal.history.sealed.pack import (
    PACKS,
    Pack,
    PackedRun,
    PackedView,
    PackEntry,
    decode_run,
    new_pack_name,
    pack_name,
    pack_path,
    write_pack,
)
from chordal.history.sealed.summary import readable_summaries, summarize_sealed
from chordal.history.unreadable import Unreadable, reading_run
from chordal_shared.ledger import ended, plans, runs, summaries
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.summaries import Dropping
from chordal_shared.ledger.upgrading import is_upgraded
from chordal_shared.ledger.write import PlanGone
from chordal_shared.model.events import EndedEvent, EventLine, decode_entries
from chordal_shared.model.fields import HEAD, RESULT
from chordal_shared.model.records import NO_VALUE, Head, RunResult
from chordal_shared.store.store import Missing, Store

FEWEST_IN_A_PACK, MOST_IN_A_PACK = 32, 500
LARGE_PLAN_BYTES = 64 * 1024
_MOST_BYTES = 8 * 1024 * 1024
_REFERENCE, _REUSE = b'"$', b'"reused"'
"""Every reference to something in the store has a key that starts with a dollar sign."""
_encode = msgspec.json.Encoder().encode
_decode_head = msgspec.json.Decoder(Head).decode
_decode_result = msgspec.json.Decoder(RunResult).decode


class _Member(NamedTuple):
    entry: PackEntry
    line: bytes
    dropping: Dropping


def pack_runs(engine: Engine, run_ids: Sequence[str]) -> list[str]:
    """Seals the small ones among the ended runs, if they are enough for a pack. Returns the other runs."""
    ledger, sealed = engine.ledger, set[str]()
    # A ledger of the first format may have readers that know no packs.
    if len(run_ids) < FEWEST_IN_A_PACK or not is_upgraded(ledger):
        return list(run_ids)
    name, size = new_pack_name(), 0
    members: list[_Member] = []
    for run in ended.read_small(ledger, run_ids):
        if size > _MOST_BYTES:
            sealed.update(_seal(engine, name, members))
            name, size, members = new_pack_name(), 0, []
        # One that is damaged is left to be sealed by itself, which reports it.
        with suppress(LookupError, ValueError, StopIteration, RecursionError):
            members.append(member := _member(run, name))
            size += len(member.line)
    sealed.update(_seal(engine, name, members))
    return [run_id for run_id in run_ids if run_id not in sealed]


def _member(run: ended.SmallRun, name: str) -> _Member:
    records = {field: Raw(text) for field, text in run.fields}
    values = {digest: Raw(text) for digest, text in run.blobs}
    line = _encode(PackedRun(run.id, records, list(map(Raw, run.log)), values))
    if b"\n" in line or decode_run(line).records.keys() != records.keys():
        raise ValueError("a record is not one line of JSON")
    head, result = _decode_head(records[HEAD]), _decode_result(records[RESULT])
    latest_first = (event for text in reversed(run.log) for event in decode_entries([(0, text)]))
    end = next(event for event in latest_first if event.event == EndedEvent.NAME).time / 1000
    start = runs.entry_time(run.log[0])
    refers = head.lineage is not None or _REUSE in line
    entry = PackEntry(
        run.id, head.workflow, result.outcome, start, end, head.plan, refers or _REFERENCE in line
    )
    summary = summarize_sealed(head, result, end, refers=refers, pack=name)
    return _Member(entry, line, Dropping(run.id, head.plan, len(run.log), summary))


def _seal(engine: Engine, name: str, members: list[_Member]) -> list[str]:
    """Returns the runs that are sealed now."""
    ledger, store = engine.ledger, engine.store.reopen()
    texts = dict(_small_plans(engine, {member.entry.plan for member in members}))
    members = [member for member in members if member.entry.plan in texts]
    if store is None or not members:
        return []
    with store.open_write(pack_path(name), replace=False) as file:
        write_pack(file, ledger.settings.namespace, [(one.entry, one.line) for one in members], texts)
    engine.store.reopen()
    answers = summaries.replace_runs(ledger, [member.dropping for member in members])
    if "sealed already" in answers:
        tidy(ledger, store, pack_path(name))  # One of them may even have been erased by now.
    return [member.entry.run for member, answer in zip(members, answers, strict=True) if answer != "changed"]


def _small_plans(engine: Engine, keys: Iterable[str]) -> Iterator[tuple[str, tuple[bytes, list[bytes]]]]:
    for key in keys:
        with suppress(PlanGone, Unreadable), reading_run(key):
            if len(packed := plans.read(engine.ledger, key)) <= LARGE_PLAN_BYTES:
                yield key, (zlib.decompress(packed), engine.plans.documents(key))


def tidy(ledger: Ledger, store: Store, path: str) -> None:
    """Takes the runs out of a pack that have been removed, or that the ledger has sealed somewhere else."""
    with suppress(Missing):
        while unwanted := _unwanted(ledger, pack := Pack(store, path)):
            if len(unwanted) == len(pack.entries):
                store.delete(path)
                return
            with store.open_write(path) as file:
                pack.copy_without(unwanted, file)


def _unwanted(ledger: Ledger, pack: Pack) -> set[str]:
    """A run that the ledger has not sealed stays. Another run with a sealed run's id is moved aside."""
    if pack.namespace != ledger.settings.namespace:
        return set()
    found, unwanted = readable_summaries(ledger, [entry.run for entry in pack.entries]), set()
    for entry in pack.entries:
        summary = found.get(entry.run)
        if summary is None or (summary.pack == pack_name(pack.path) and summary.evidence != "removed"):
            continue
        if (summary.workflow, summary.outcome, summary.ended) != (entry.workflow, entry.outcome, entry.ended):
            aside = superseded_path(archive_path(pack.namespace, entry.run), entry.ended)
            pack.store.create(aside, _archive_of(pack.view(entry.run)).getvalue())
        unwanted.add(entry.run)
    return unwanted


def search_packs(store: Store, namespace: str, run_id: str) -> PackedView | None:
    """Finds the latest copy of a run without the ledger, by reading every pack until then."""
    for path in reversed(store.list(PACKS)):
        with suppress(Missing, Damaged, OtherFormat):
            if (pack := Pack(store, path)).namespace == namespace and run_id in pack:
                break
    else:
        return None
    return pack.view(run_id)


def bundle_of_packed(view: PackedView) -> Bundle:
    """Derives the run's bundle. It is the same each time, and the same as if it had been sealed alone."""
    return Bundle(zipfile.ZipFile(_archive_of(view)), place_in_pack(view.pack.path, view.id), view.pack.store)


def place_in_pack(path: str, run_id: str) -> str:
    return f"{path}#{run_id}"


def _archive_of(view: PackedView) -> io.BytesIO:
    with reading_run(view.id), archive_writer(file := io.BytesIO()) as writer:
        write_bundle(PackedSource(view), writer)
    return file


class PackedSource:
    """The `BundleSource` of a run in a pack."""

    def __init__(self, view: PackedView) -> None:
        self._view = view
        self.run_id, self.namespace, self.head, self.program = (
            view.id,
            view.pack.namespace,
            view.head,
            view.program,
        )

    def plan(self) -> Iterable[bytes]:
        return [self._view.plan_text()]

    def documents(self) -> list[bytes]:
        return self._view.documents()

    def events(self) -> Iterable[list[EventLine]]:
        return [list(self._view.events())]

    def records(self) -> Iterable[list[RecordLine]]:
        records = self._view.packed.records
        return [[RecordLine(field, records[field]) for field in sorted(records)]]

    def values(self, digests: set[str]) -> Iterable[ValueLine]:
        return (
            ValueLine(digest, self._view.packed.values.get(digest, NO_VALUE)) for digest in sorted(digests)
        )

    def erasure(self) -> Erasure | None:
        return None
