"""Checks by digest what a new member of a family would take over, and says which files have changed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from chordal.history.files import FolderChanges, OperationFiles, changes_between, shown_name, summary_of
from chordal.rules.graph_index import OperationRef
from chordal_shared.files.reference import FileRef, as_ref, refs_in, replace_refs
from chordal_shared.files.value import File, Folder
from chordal_shared.model.operation_id import stable_id
from chordal_shared.model.prior_results import FileUse, PriorResult
from chordal_shared.model.records import Operation
from chordal_shared.steps.workspace import Workspace
from chordal_shared.store.files import file_path


def named_again(inputs: dict[str, Any], workspace: Workspace) -> dict[str, Any]:
    """A run's inputs, with each outside file only named, so that submitting them reads it as it is now."""

    def name(ref: FileRef) -> dict[str, Any]:
        if ref.place is None or not workspace.is_genuine(ref):
            return ref.to_json()
        return (Folder if ref.folder else File)(ref.place, ref.name).to_json()

    return {
        port: replace_refs(value, name) if any(refs_in(value)) else value for port, value in inputs.items()
    }


def use_of(files: OperationFiles, ref: OperationRef, op: Operation) -> FileUse:
    """How a step that has succeeded dealt in files."""
    inputs, makes = files.inputs(ref, op).values(), bool(files.in_ports(op.outputs))
    if not any(map(files.in_value, inputs)):
        return "makes" if makes else "none"
    if not makes:
        return "takes"
    return "only" if all(_is_only_files(value, len(files.in_value(value))) for value in inputs) else "both"


def _is_only_files(value: Any, count: int) -> bool:
    """Whether it is a file or a list of files, given how many it holds."""
    if isinstance(value, list):
        return count == len(value) > 0 and as_ref(value[0]) is not None and as_ref(value[-1]) is not None
    return as_ref(value) is not None


class EarlierFiles:
    """The files of a family's latest member, whose `operations` are given by `stable_id`."""

    def __init__(
        self, files: OperationFiles, operations: Mapping[str, tuple[OperationRef, Operation]]
    ) -> None:
        self._files, self.operations = files, operations
        self._spoiled: dict[str, str] = {}
        self._folders: FolderChanges | None = None

    def forget_changed(self, priors: dict[str, PriorResult], workspace: Workspace) -> None:
        """Drops each result with a stored file that has gone, or an outside one that is not what it was."""
        self._folders = FolderChanges(lambda digest: workspace.store.store.read(file_path(digest)))
        made = {
            name: [file for result in prior.successes for file in self._files.in_ports(result.outputs)]
            for name, prior in priors.items()
            if any(result.file_use not in ("none", "takes") for result in prior.successes)
        }
        genuine = list(filter(workspace.is_genuine, {file for files in made.values() for file in files}))
        spoiled = workspace.store.spoiled(genuine) if genuine else set()
        for name, files in made.items() if spoiled else ():
            if file := next((file for file in files if file in spoiled), None):
                priors[name] = replace(priors[name], successes=())
                fate = "has gone from the store" if file.place is None else "has changed or gone"
                self._spoiled[name] = f"its output {shown_name(file)} {fate}"

    def what_changed(self, ref: OperationRef, inputs: Mapping[str, Any]) -> str | None:
        """What has become of the files that the operation took or made last time, if anything has."""
        if (earlier := self.operations.get(name := stable_id(ref.id))) is not None:
            taken = [file for value in inputs.values() for file in self._files.in_value(value)]
            if changes := changes_between(self._files.taken(*earlier), taken):
                inside = self._folders.inside(changes[0]) if self._folders else []
                return summary_of([*(inside or changes[:1]), *changes[1:]])
        return self._spoiled.get(name)

    def reached_from(self, operations: Iterable[str]) -> Iterator[tuple[OperationRef, FileRef]]:
        """Each step that took a file which these, or such a step, made last time. It comes with that file."""
        waiting = [name for name in operations if name in self.operations]
        takers = defaultdict(list)
        for name, (ref, op) in self.operations.items() if waiting else ():
            for file in self._files.taken(ref, op) if ref.node.impl and not op.sub_call else ():
                takers[file].append(name)
        seen = set(waiting)
        for name in waiting:
            ref, op = self.operations[name]
            passed_on = set(self._files.taken(ref, op))
            for file in self._files.in_ports(op.outputs):
                for taker in () if file in passed_on else takers.pop(file, ()):
                    if taker not in seen:
                        seen.add(taker)
                        waiting.append(taker)
                        yield self.operations[taker][0], file
