"""A run's result, with the Python type that its workflow gave it."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec

from chordal.engine.input_files import InputFiles
from chordal.history.status import Status
from chordal.history.view import RunView
from chordal_shared.errors import ChordalError, Refused
from chordal_shared.files.reference import MARK
from chordal_shared.steps.items import Item
from chordal_shared.values import RESULT, BadValue

if TYPE_CHECKING:
    from chordal.authoring.typed.compiled import Compiled
    from chordal.authoring.typed.flows import Flow
    from chordal_shared.steps.interface import Codec


class RunFailed(ChordalError):
    """A run that was asked for its result did not succeed. `status` says what became of it."""

    code = "CH-1154"
    exit_status = 1

    def __init__(self, status: Status) -> None:
        fate = {"failed": "failed", "held": "is held for a person"}.get(
            status.outcome, f"was {status.outcome}"
        )
        errors = [
            f"\n  {each['code']}  {each['operation']}: {each['message']}" for each in status.errors[-5:]
        ]
        super().__init__(f"run {status.run!r} {fate}{':' * bool(errors)}{''.join(errors)}")
        self.status = status


def result_of(status: Status, find_codec: Callable[[], "Codec | None"]) -> Any:
    """The output `result`, or all the outputs of a document that names its own. None if there are none."""
    if status.outcome != "succeeded":
        raise RunFailed(status)
    if status.outputs.keys() != {RESULT}:
        return status.outputs or None
    codec = find_codec()
    try:
        return codec.load(status.outputs[RESULT], "the result") if codec else status.outputs[RESULT]
    except BadValue as error:
        raise ChordalError(f"run {status.run!r} succeeded, but {error}", code=RunFailed.code) from None


def result_type(view: RunView) -> "Codec | None":
    """For a run that was found by its id: the type that its workflow has here, or else that of its port."""
    from chordal_shared.steps import hints
    from chordal_shared.steps.interface import Codec

    graph = view.sparse_program.plan.graphs[0]
    if RESULT not in graph.outputs:
        return None
    sink, name = graph.outputs[RESULT]
    port_type = next(port.type for port in graph.nodes[sink].inputs if port.name == name)
    if (types := defined_types(graph.id)) and types.returned.type == port_type:
        return types.returns
    return next((Codec(hint) for hint, kind in hints.KINDS.items() if kind.port_type == port_type), None)


def defined_types(workflow: str) -> "Compiled | None":
    """Those of the workflow with this id, if this process has defined one."""
    flows = sys.modules.get("chordal.authoring.typed.flows")
    flow: Flow[..., Any] | None = flows.Flow.defined.get(workflow) if flows else None
    with suppress(Refused):
        return flow.compile() if flow else None
    return None


def with_files(files: InputFiles, data: Any, load: Callable[[], Any]) -> Any:
    """What `load` makes of the JSON `data`, with files that the client can open."""
    if MARK not in msgspec.json.encode(data):
        return load()
    with files.workspace.active():
        return files.workspace.restore(load())


def typed_item(
    files: InputFiles, types: "Compiled | None", name: str, item: Item[Any, Any]
) -> Item[Any, Any]:
    """The item stays JSON if it does not fit its type, which may be the very reason that it failed."""

    def load() -> Item[Any, Any]:
        with suppress(BadValue):
            return types.typed_item(name, item) if types else item
        return item

    typed: Item[Any, Any] = with_files(files, (item.item, item.value), load)
    return typed
