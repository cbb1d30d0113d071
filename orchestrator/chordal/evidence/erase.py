"""Rewrites a sealed run without its values. Their digests stay, so the bundle can still be verified."""

from collections.abc import Iterable, Iterator
from itertools import chain

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from chordal.evidence.writer import archive_writer, write_bundle
from chordal.history import user_data
from chordal.history.sealed.bundle import Bundle
from chordal.history.sealed.format import EVENTS, MANIFEST, PLAN, RECORDS, Erasure, RecordLine, ValueLine
from chordal.history.sealed.view import BundleView
from chordal.history.user_data import Role, layout_of, layout_of_event, layout_of_field, rewrite
from chordal_shared import identities
from chordal_shared.model.events import EventLine, FactsEvent
from chordal_shared.model.facts import OwnFacts, own_facts

_GONE = Raw(b'"[erased]"')


def erase_bundle(bundle: Bundle, by: str, reason: str | None, now: float, *, dry_run: bool) -> Erasure:
    """Replaces the bundle in its store, atomically."""
    bundle.require_intact()
    previous = identities.digest(bundle.read(MANIFEST))
    source = _ErasedSource(BundleView(bundle), Erasure(by, now, 0, 0, previous, reason))
    if dry_run:
        for _ in chain(source.events(), source.records()):
            pass
    else:
        assert bundle.store is not None
        with bundle.store.open_write(bundle.where) as file, archive_writer(file) as writer:
            write_bundle(source, writer)
    return source.erasure()


class _ErasedSource:
    """The `BundleSource` of a sealed run, which erases as it reads and counts what it has erased."""

    def __init__(self, view: BundleView, erasure: Erasure) -> None:
        self._view, self._erasure = view, erasure
        self.run_id, self.namespace = view.id, view.manifest.namespace
        self.head, self.program = view.head, view.sparse_program
        self._values = self._texts = 0

    def plan(self) -> Iterable[bytes]:
        return self._view.bundle.chunks(PLAN)

    def documents(self) -> list[bytes]:
        return self._view.documents()

    def events(self) -> Iterator[list[EventLine]]:
        for batch in self._view.bundle.batches(EVENTS, EventLine):
            for line in batch:
                if line.event == FactsEvent.NAME:
                    line.detail = self._erase_facts(line)
                elif line.detail:
                    line.detail = rewrite(line.detail, layout_of_event(line), self._erase)
            yield batch

    def records(self) -> Iterator[list[RecordLine]]:
        for batch in self._view.bundle.batches(RECORDS, RecordLine):
            for line in batch:
                line.value = rewrite(line.value, layout_of_field(line.field), self._erase)
            yield batch

    def values(self, digests: set[str]) -> Iterable[ValueLine]:
        return ()

    def erasure(self) -> Erasure:
        return replace(self._erasure, values=self._values, texts=self._texts)

    def _erase(self, role: Role, part: Raw) -> Raw:
        if role == "text":
            self._texts += 1
            return _GONE
        if role == "config":
            part = Raw(msgspec.json.encode(user_data.parts_of(part), order="sorted"))
        self._values += 1
        return Raw(msgspec.json.encode({user_data.ERASED: user_data.digest_of(part)}))

    def _erase_facts(self, event: EventLine) -> Raw:
        """Keeps those of Chordal's own facts that quote no value. A step's notes may hold anything."""
        facts, own = event.details, msgspec.to_builtins(own_facts(event))
        kept = {name: fact for name, fact in own.items() if name not in layout_of(OwnFacts)}
        self._texts += len(facts) - len(kept)
        return Raw(msgspec.json.encode({name: kept.get(name, _GONE) for name in facts}))
