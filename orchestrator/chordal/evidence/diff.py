"""Compares two runs: first by identity, then operation by operation."""

import heapq
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any

import msgspec

from chordal.evidence.indexes import written
from chordal.evidence.lineage import step_and_config
from chordal.evidence.stored_files import listing_in, refs_of
from chordal.history.files import FileChange, FolderChanges, OperationFiles, changes_between, shown_name
from chordal.history.sealed.format import LINEAGE, LineageLine
from chordal.history.sealed.view import BundleView
from chordal.history.user_data import digests_of
from chordal.history.view_snapshot import transaction_over
from chordal_shared.files.reference import FileRef
from chordal_shared.model.facts import artifact_records
from chordal_shared.model.lifecycle import PENDING, UNREACHED
from chordal_shared.model.operation_id import is_in_loop
from chordal_shared.model.plan import Graph, Node
from chordal_shared.model.records import Operation, RunResult, blob_digest

IDENTITIES = ("graph", "plan", "execution", "environment", "cache", "artifact")
_IDENTITY_OF = {
    **dict.fromkeys(("presence", "state", "step", "config", "code", "inputs", "artifacts read"), "execution"),
    "environment": "environment",
    "cache key": "cache",
    **dict.fromkeys(("outputs", "artifacts written"), "artifact"),
}
_DERIVED = frozenset({"awaits", "owners", "sources", "targets", "watchers", "losers", "flows", "entry"})


class ChangedOperation(msgspec.Struct, frozen=True, omit_defaults=True):
    operation: str
    node: str
    differs: list[str]
    states: tuple[str | None, str | None]
    iteration: tuple[int | str, ...] = ()
    item: Any = None
    input_files: list[FileChange] = []
    output_files: list[FileChange] = []


class Difference(msgspec.Struct, frozen=True):
    """What `chordal diff` reports."""

    runs: tuple[str, str]
    outcomes: tuple[str, str]
    same: bool
    first: str | None
    """The first identity that differs, in the order of `identities`."""
    identities: dict[str, str]
    inputs: list[str]
    outputs: list[str]
    nodes: dict[str, list[str]]
    """What differs in each node's definition."""
    operations: list[ChangedOperation]
    source_files: list[FileChange] = []
    """What differs among the files outside the store that the runs name."""
    output_files: list[FileChange] = []


def compare(a: BundleView, b: BundleView) -> Difference:
    files = _FileComparison(a, b)
    changed = sorted(_changed_operations(a, b, files), key=_order)
    found = {_IDENTITY_OF[aspect] for one in changed for aspect in one.differs}
    before, after = a.manifest.fingerprints, b.manifest.fingerprints
    found |= {name for name in ("graph", "plan") if before[name] != after[name]}
    first = next((name for name in IDENTITIES if name in found), None)
    outcomes = a.manifest.outcome, b.manifest.outcome
    return Difference(
        (a.id, b.id),
        outcomes,
        first is None and outcomes[0] == outcomes[1],
        first,
        {name: "differs" if name in found else "same" for name in IDENTITIES},
        _unequal(digests_of(a.head.inputs, a.erased), digests_of(b.head.inputs, b.erased)),
        _unequal(a.manifest.outputs, b.manifest.outputs),
        _changed_nodes(a, b) if "plan" in found else {},
        changed,
        files.sources(),
        files.run_outputs(),
    )


class _FileComparison:
    """Compares the files of two runs. It does no more if they have none, or if one has been erased."""

    def __init__(self, a: BundleView, b: BundleView) -> None:
        self._refs = [set[FileRef]() if a.erased or b.erased else refs_of(view.bundle) for view in (a, b)]
        self._sides = [(view, OperationFiles(transaction_over(view))) for view in (a, b) if any(self._refs)]
        self._folders = FolderChanges(partial(listing_in, (a.bundle, b.bundle)))

    def of_operation(self, operation: str) -> tuple[list[FileChange], list[FileChange]]:
        """What differs in the files that it took, and in those that it made or in its folders."""
        taken, made = [], []
        for view, files in self._sides:
            op = _record(view, operation)
            ref = view.sparse_program.locate(operation) if op.attempt and not op.sub_call else None
            taken.append(files.taken(ref, op) if ref else [])
            made.append(files.in_ports(op.outputs))
        if not self._sides:
            return [], []
        return changes_between(*taken), self._folders.added_to(changes_between(*made))

    def sources(self) -> list[FileChange]:
        outside = (sorted((ref for ref in refs if ref.place), key=shown_name) for refs in self._refs)
        return self._folders.added_to(changes_between(*outside))

    def run_outputs(self) -> list[FileChange]:
        outputs = [files.in_ports((view.result() or RunResult("")).outputs) for view, files in self._sides]
        return self._folders.added_to(changes_between(*outputs)) if outputs else []


def _order(changed: ChangedOperation) -> tuple[Any, ...]:
    """One run's loop may have keys where the other's has indexes."""
    return changed.node, [(isinstance(part, str), part) for part in changed.iteration], changed.operation


def _unequal(a: dict[str, Any], b: dict[str, Any]) -> list[str]:
    return sorted(name for name in a.keys() | b.keys() if a.get(name) != b.get(name))


def _changed_nodes(a: BundleView, b: BundleView) -> dict[str, list[str]]:
    before, after = _definitions(a), _definitions(b)
    changed = {name: ["removed"] for name in before if name not in after}
    for name, (node, graph) in after.items():
        if name not in before:
            changed[name] = ["added"]
        elif fields := _unequal(_definition(*before[name]), _definition(node, graph)):
            changed[name] = ["edges" if field == "links" else field for field in fields]
    return changed


def _definitions(view: BundleView) -> dict[str, tuple[Node, Graph]]:
    """Every node with its graph. A subworkflow's nodes are named after its document's id."""
    return {
        f"{graph.id}:{name}" if number else name: (node, graph)
        for number, graph in enumerate(view.sparse_program.plan.graphs)
        for name, node in graph.nodes.items()
    }


def _definition(node: Node, graph: Graph) -> dict[str, Any]:
    fields = {name: value for name, value in msgspec.structs.asdict(node).items() if name not in _DERIVED}
    fields["resources"] = [(role, graph.resources[name]) for role, name in node.resources]
    fields["artifacts"] = [(graph.artifacts[name], direction) for name, direction in node.artifacts]
    return fields


def _changed_operations(a: BundleView, b: BundleView, files: _FileComparison) -> Iterator[ChangedOperation]:
    merged = heapq.merge(_lineage(a, 0), _lineage(b, 1))
    for operation, group in groupby(merged, lambda entry: entry[0]):
        lines = {side: line for _, side, line in group}
        old, new = lines.get(0), lines.get(1)
        if differs := _aspects(a, b, old, new) if old and new else ["presence"]:
            view = b if new else a
            ref = view.sparse_program.locate(operation)
            item = _record(view, operation).item if ref.scope.kind == "iteration" else None
            shown = view.value(item) if item and not blob_digest(item) else None
            states, changes = (_state(old), _state(new)), files.of_operation(operation)
            yield ChangedOperation(operation, ref.node.id, differs, states, ref.iteration, shown, *changes)


def _lineage(view: BundleView, side: int) -> Iterator[tuple[str, int, LineageLine]]:
    """Yields the lineage, without the records that only stand for a loop member's last iteration."""
    for line in view.bundle.lines(LINEAGE, LineageLine):
        name = line.operation
        if line.attempt or not view.sparse_program.locate(name).node.owners or is_in_loop(name):
            yield name, side, line


def _state(line: LineageLine | None) -> str | None:
    return None if line is None else PENDING if line.state == UNREACHED else line.state


def _aspects(a: BundleView, b: BundleView, old: LineageLine, new: LineageLine) -> list[str]:
    """Names what differs. A reused result has no code, environment or files of its own to compare."""
    pairs: dict[str, tuple[Any, Any]] = {"state": (old.state, new.state)}
    if old.execution != new.execution and old.execution and new.execution:
        before, after = _executed(a, old.operation), _executed(b, old.operation)
        pairs |= {name: (before[name], after[name]) for name in before}
    if old.attempt and new.attempt:
        pairs |= {"environment": (old.environment, new.environment), "cache key": (old.cache, new.cache)}
        pairs["artifacts read"] = _read(old) or None, _read(new) or None
        pairs["artifacts written"] = written(old) or None, written(new) or None
    reused = old.reused or new.reused
    differs = [name for name, pair in pairs.items() if pair[0] != pair[1] and not (reused and None in pair)]
    return differs + ["outputs"] * (old.outputs != new.outputs)


def _read(line: LineageLine) -> list[tuple[str, str]]:
    records = artifact_records(line.artifacts)
    return sorted({(record["id"], record["digest"]) for record in records if record["access"] == "read"})


def _executed(view: BundleView, operation: str) -> dict[str, Any]:
    op = _record(view, operation)
    impl, config = step_and_config(view.sparse_program.locate(operation).node, op)
    return {"step": impl, "config": config, "code": op.code_digest, "inputs": op.inputs_digest}


def _record(view: BundleView, operation: str) -> Operation:
    return view.get(operation, Operation) or Operation()
