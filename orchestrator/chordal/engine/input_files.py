"""Reads the files that a run is given as inputs, in the process that submits it."""

import atexit
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from chordal.language.expressions.evaluation import evaluate
from chordal.rules.ports import input_ports
from chordal_shared import values
from chordal_shared.errors import Refused, Unavailable
from chordal_shared.files.reference import NO_STORE, NOT_MOVED, FileError, refs_in
from chordal_shared.files.value import is_only_named
from chordal_shared.model.plan import Graph

if TYPE_CHECKING:
    from chordal_shared.steps.workspace import Workspace
    from chordal_shared.store.store import Store

BAD_FILE = "CH-1210"


class InputFiles:
    """A client's access to files. A server, which acts for others, has `may_name` off."""

    def __init__(self, open_store: "Callable[[], Store | None]", *, may_name: bool = True) -> None:
        self._open_store, self.may_name = open_store, may_name

    @cached_property
    def workspace(self) -> "Workspace":
        """The copies that it fetches last until the process ends, since a path may outlive its `File`."""
        from chordal_shared.steps.workspace import Workspace
        from chordal_shared.store.files import FileStore

        workspace = Workspace(lambda: FileStore(store) if (store := self._open_store()) else None)
        atexit.register(workspace.close)
        return workspace


def with_default_files(graph: Graph, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Adds each default that is a file's path, which only the submitter can read."""
    if len(given) == len(graph.inputs) and given.keys() == graph.inputs.keys():
        return given
    defaults = {
        name: evaluate(port.default, None)  # type: ignore[arg-type]  # A literal reads no scope.
        for name, port in input_ports(graph).items()
        if port.default is not None and name not in given and values.names_files(port.type)
    }
    return {**defaults, **given}


def read_input(files: InputFiles | None, graph: Graph, name: str, value: Any) -> Any:
    """The input's JSON, with a real reference for each file that it names."""
    place, refs = f"workflow {graph.id!r}: input {name!r}", list(refs_in(value))
    if any(map(is_only_named, refs)) and not (files and files.may_name):
        raise Refused(
            f"{place} names a file, and the server reads no file or URL for a caller. Give a file from "
            "another run's values, or submit the run with the command line or the Python client",
            code=BAD_FILE,
        )
    if files is None:
        return value
    try:
        if values.names_files(input_ports(graph)[name].type):
            for ref in refs:
                if not (is_only_named(ref) or files.workspace.is_genuine(ref)):
                    raise FileError(f"{ref.name!r} is not a {ref.kind} that this fleet has been given")
        return files.workspace.settle(value)
    except FileError as error:
        kind = Unavailable if error.code == NOT_MOVED else Refused
        raise kind(f"{place}: {error}", code=NO_STORE if error.code == NO_STORE else BAD_FILE) from None
