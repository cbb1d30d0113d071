"""Reads the files that a run is given as inputs, in the process that submits it."""

import atexit
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from chordal.language.expressions.evaluation import evaluate
from chordal.rules.ports import input_ports
from chordal_shared import values
from chordal_shared.errors import Refused, Unavailable
from chordal_shared.files.reference import (
    MARK,
    NO_STORE,
    NOT_MOVED,
    FileError,
    FileRef,
    refs_in,
    replace_refs,
)
from chordal_shared.files.value import is_only_named, named, written
from chordal_shared.model.plan import Graph

if TYPE_CHECKING:
    from chordal_shared.steps.workspace import Workspace
    from chordal_shared.store.store import Store

BAD_FILE = "CH-1210"


class InputFiles:
    """A client's access to files. A server, which acts for others, has `may_name` off."""

    def __init__(self, open_store: "Callable[[], Store | None]") -> None:
        self._open_store, self.may_name = open_store, True

    def settle(self, value: Any) -> Any:
        return self.workspace.settle(value)

    def postponed(self) -> "InputFiles":
        """For a schedule: it keeps a file's place, and leaves the reading to each of its runs."""
        return _Postponed(self._open_store)

    @cached_property
    def for_schedules(self) -> "InputFiles":
        """Reads the files that a schedule names, even in a server."""
        return InputFiles(self._open_store)

    def due(self, value: Any) -> Any:
        """The JSON with each postponed file named, to be read now."""

        def at_place(ref: FileRef) -> Any:
            return named(ref) if not ref.digest and self.workspace.is_genuine(ref) else ref.to_json()

        return replace_refs(value, at_place)

    def checked(self, value: Any, place: str, *, is_typed: bool = False) -> Any:
        """The JSON with a real reference for each file that it names. `is_typed` refuses any false one."""
        refs = list(refs_in(value))
        if not self.may_name and any(map(is_only_named, refs)):
            raise Refused(
                f"{place} names a file, and the server reads no file or URL for a caller. Give a file from "
                "another run's values, or use the command line or the Python client",
                code=BAD_FILE,
            )
        try:
            for ref in refs if is_typed else ():
                if not (is_only_named(ref) or self.workspace.is_genuine(ref)):
                    raise FileError(f"{ref.name!r} is not a {ref.kind} that this fleet has been given")
            return self.settle(value)
        except FileError as error:
            kind = Unavailable if error.code == NOT_MOVED else Refused
            raise kind(f"{place}: {error}", code=NO_STORE if error.code == NO_STORE else BAD_FILE) from None

    def in_outputs(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """What a person gives as outputs, with each value that holds a file as JSON."""
        for name, value in outputs.items():
            if holds_files(value):
                data = msgspec.json.decode(_encode(value))
                outputs = outputs | {name: self.checked(data, f"output {name!r}")}
        return outputs

    @cached_property
    def workspace(self) -> "Workspace":
        """The copies that it fetches last until the process ends, since a path may outlive its `File`."""
        from chordal_shared.steps.workspace import Workspace
        from chordal_shared.store.files import FileStore

        workspace = Workspace(lambda: FileStore(store) if (store := self._open_store()) else None)
        atexit.register(workspace.close)
        return workspace


class _Postponed(InputFiles):
    def settle(self, value: Any) -> Any:
        return replace_refs(
            value, lambda ref: (self.workspace.store.sign(ref) if is_only_named(ref) else ref).to_json()
        )


def holds_files(value: Any) -> bool:
    """Whether a Python value holds a file or a reference. One that JSON cannot hold does not."""
    with suppress(TypeError, ValueError, RecursionError):
        return MARK in _encode(value)
    return False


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
    place = f"workflow {graph.id!r}: input {name!r}"
    if files is not None:
        return files.checked(value, place, is_typed=values.names_files(input_ports(graph)[name].type))
    if any(map(is_only_named, refs_in(value))):
        raise Refused(f"{place} names a file, which cannot be given here", code=BAD_FILE)
    return value


def _encode(value: Any) -> bytes:
    return msgspec.json.encode(value, enc_hook=_written)


def _written(value: Any) -> Any:
    return values.dump_model(value) if hasattr(type(value), "model_dump") else written(value)
