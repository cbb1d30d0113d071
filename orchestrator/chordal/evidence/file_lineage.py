"""Follows a run's files back, through the steps that made them, to the files that it was given."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

import msgspec

from chordal.evidence.lineage import sources_of
from chordal.history.files import OperationFiles, shown_name
from chordal.history.view import RunView
from chordal.history.view_snapshot import transaction_over
from chordal.rules.graph_index import OperationRef
from chordal_shared.files.reference import FileRef
from chordal_shared.model.lifecycle import COMPENSATED, SUCCEEDED
from chordal_shared.model.records import Operation

Iteration = tuple[int | str, ...]


class TracedFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """A file, with the step that made or found it. A run's input has no step."""

    name: str
    digest: str
    size: int
    place: str | None = None
    operation: str | None = None
    reused: str | None = None
    feeds: str | None = None
    """The operation that took it."""


class FileTrace(msgspec.Struct, frozen=True):
    """`sources` were made from no other file. `between` are those made on the way, nearest first."""

    between: list[TracedFile]
    sources: list[TracedFile]


class FileLineage:
    """It reads every operation of the run, but only once it is asked about a file."""

    def __init__(self, view: RunView) -> None:
        self._view, self._locate = view, view.sparse_program.locate
        self.files = OperationFiles(transaction_over(view))
        self._plain: dict[str, dict[Iteration, list[OperationRef]]] = {}

    @cached_property
    def steps(self) -> dict[str, Operation]:
        """The operations whose step succeeded, with each loop's items in the order of its list."""
        operations = dict(self._view.operations())

        def position(name: str) -> list[int]:
            items = (ref for ref in reversed(self._locate(name).outwards()) if ref.scope.kind == "iteration")
            return [
                label
                if isinstance(label := ref.scope.label, int)
                else operations.get(ref.id, Operation()).index
                for ref in items
            ]

        done = (SUCCEEDED, COMPENSATED)
        names = [name for name, op in operations.items() if op.state in done and op.inputs_digest]
        return {name: operations[name] for name in sorted(names, key=lambda name: (position(name), name))}

    @cached_property
    def makers(self) -> dict[FileRef, list[OperationRef]]:
        """The steps that gave each file without having taken it."""
        found = defaultdict(list)
        for name, op in self.steps.items():
            if not op.sub_call and (made := self.files.in_ports(op.outputs)):
                taken = set(self.files.taken(ref := self._locate(name), op))
                for file in dict.fromkeys(made):
                    if file not in taken:
                        found[file].append(ref)
        return dict(found)

    @cached_property
    def _steps_within(self) -> dict[str, list[OperationRef]]:
        """For each step, loop and subworkflow, the steps that it stands for."""
        found = defaultdict(list)
        for ref in map(self._locate, self.steps):
            for outer in ref.outwards():
                found[outer.id].append(ref)
                if outer.scope.kind == "iteration" and outer.scope.owner:
                    found[outer.scope.owner.scope.prefix + outer.node.id].append(ref)
        return found

    def find(self, subject: str) -> list[FileRef]:
        """The files with this digest, or else this place, or else this name."""
        known = [*self.makers, *self.files.in_ports(self._view.head.inputs)]
        by_place = [file for file in known if subject in (file.digest, file.place)]
        by_end = [
            file for file in known if file.name == subject or (file.place or "").endswith("/" + subject)
        ]
        return list(dict.fromkeys(by_place or by_end))

    @cached_property
    def _maker_for_item(self) -> dict[tuple[FileRef, Iteration], OperationRef]:
        return {(file, ref.iteration): ref for file, refs in self.makers.items() for ref in reversed(refs)}

    def describe(self, file: FileRef, maker: OperationRef | None, feeds: str | None = None) -> TracedFile:
        place = None if file.place is None else shown_name(file)
        operation, reused = (maker.id, self.steps[maker.id].reused) if maker else (None, None)
        return TracedFile(file.name, file.digest, file.size, place, operation, reused, feeds)

    def trace(self, starts: Iterable[OperationRef]) -> FileTrace:
        """Goes back from the operations."""
        waiting = list(starts)
        seen: set[object] = set()
        found = FileTrace([], [])
        for ref in waiting:
            if ref.id in seen:
                continue
            seen.add(ref.id)
            op = self.steps.get(ref.id) or self._view.get(ref.id, Operation) or Operation()
            for file in self.files.taken(ref, op):
                for maker in self._makers_for(file, ref, seen):
                    is_made = maker and not self._was_found_by(maker, file)
                    (found.between if is_made else found.sources).append(self.describe(file, maker, ref.id))
                    waiting += [maker] if maker and is_made else []
            waiting += self._givers_of_values(ref, seen)
        found.sources.sort(key=lambda file: file.place or file.name)
        return found

    def _was_found_by(self, step: OperationRef, file: FileRef) -> bool:
        """Whether it is an outside file, and the step took no file, or took a folder that holds it."""
        if file.place is None:
            return False
        taken = self.files.taken(step, self.steps[step.id])
        return not taken or any(one.place and file.place.startswith(one.place + "/") for one in taken)

    def _makers_for(self, file: FileRef, taker: OperationRef, seen: set[object]) -> list[OperationRef | None]:
        """Those not met before. If several made the very same file, an item takes its own, and others all."""
        own = self._maker_for_item.get((file, taker.iteration)) if taker.iteration else None
        if (key := (file, own and own.id)) in seen:
            return []
        seen.add(key)
        return [own] if own else [*self.makers.get(file, ())] or [None]

    def _givers_of_values(self, taker: OperationRef, seen: set[object]) -> Iterator[OperationRef]:
        """The steps before it that made no file, through which files may have had their say."""
        for source in sources_of(taker):
            if (source, taker.iteration) not in seen:
                seen.add((source, taker.iteration))
                by_item = self._plain_steps_by_item(source)
                if own := by_item.get(taker.iteration):
                    yield from own
                elif (source, None) not in seen:
                    seen.add((source, None))
                    yield from (ref for refs in by_item.values() for ref in refs)

    def _plain_steps_by_item(self, source: str) -> dict[Iteration, list[OperationRef]]:
        if source not in self._plain:
            self._plain[source] = defaultdict(list)
            refs = self._steps_within.get(source, [])
            if not refs and not self._locate(source).node.impl:
                refs = [self._locate(source)]
            for ref in refs:
                if ref.id not in self.steps or not self.files.in_ports(self.steps[ref.id].outputs):
                    self._plain[source][ref.iteration].append(ref)
        return self._plain[source]
