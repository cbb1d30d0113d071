"""The handle that the builder gives for a node, through which edges and outputs are written."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from chordal.authoring.operators import Condition, Output
from chordal.authoring.options import several
from chordal.authoring.parts import Port
from chordal_shared.errors import Refused

if TYPE_CHECKING:
    from chordal.authoring.builder import Workflow

Following = TypeVar("Following", bound="Node | Sequence[Node]")


class Node:
    """A node of a `Workflow`. `a >> b` adds a control edge, also for lists, and `a["port"]` is an output."""

    def __init__(self, workflow: "Workflow", id: str, outputs: Mapping[str, Port]) -> None:
        self.workflow = workflow
        self.id = id
        self._outputs = outputs

    def __repr__(self) -> str:
        return f"Node({self.id!r})"

    def __str__(self) -> str:
        return self.id

    def __getitem__(self, port: str) -> Output:
        if port not in self._outputs:
            known = ", ".join(self._outputs) or "none"
            raise Refused(f"node '{self.id}' has no output {port!r}; it has {known}")
        return Output(self.id, port, self._outputs[port].type, self.workflow.id)

    def __rshift__(self, following: Following) -> Following:
        for target in as_nodes(following, "what follows >>"):
            self.workflow.edge(self, target)
        return following

    def __rrshift__(self, earlier: "Sequence[Node]") -> "Node":
        for source in as_nodes(earlier, "what comes before >>"):
            self.workflow.edge(source, self)
        return self

    def on_error(self, handler: "Node | str", *, when: Condition | None = None) -> "Node":
        self.workflow.edge(self, handler, "error", when=when)
        return self

    def undone_by(self, compensator: "Node | str", *, when: Condition | None = None) -> "Node":
        self.workflow.edge(self, compensator, "compensation", when=when)
        return self


def as_nodes(nodes: object, place: str) -> list[Node | str]:
    return several(nodes, Node | str, "a node or its id", place)
