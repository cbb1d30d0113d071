"""What a typed workflow compiles to: its document, and the Python types that the document cannot hold."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import NoneType
from typing import Any

from chordal.authoring.builder import Workflow
from chordal.authoring.mistakes import Draft
from chordal.authoring.parts import Port
from chordal_shared.steps.composition import Callee
from chordal_shared.steps.interface import Codec, Interface
from chordal_shared.steps.items import Item
from chordal_shared.values import RESULT, RETURN


@dataclass(eq=False)
class Compiled:
    """A workflow whose body has run. `nodes` lacks the sink, whose one input is `returned`."""

    nodes: Workflow
    sink: str
    returned: Port
    interface: Interface
    returns: Codec
    has_ordered: bool
    callees: dict[str, Callee[..., Any]]
    """The step or the workflow that each node calls."""
    children: dict[str, "Compiled"]
    """That of each subworkflow node."""
    loops: dict[str, tuple[str, Codec]]
    """Each loop's body, and the type of its items."""
    answers: dict[str, dict[str, Codec]]
    """The outputs of each node that a person or an event fills."""
    files: dict[str, tuple[Any, Codec]]
    """The JSON and the type of each input's default that holds files. The submitter has to read those."""

    @cached_property
    def draft(self) -> Draft:
        """The document to submit, with those of its subworkflows."""
        return self._draft(None if self.returns.hint is NoneType else RESULT)

    @cached_property
    def as_child(self) -> tuple[str, bytes]:
        """The file name and the document by which other workflows call it."""
        draft = self._draft(RETURN)
        draft.validate()
        return f"{self.nodes.id}-{hashlib.sha256(draft.source).hexdigest()[:12]}.hxml", draft.source

    @cached_property
    def descendants(self) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        for child in dict.fromkeys(self.children.values()):
            found |= {child.as_child[0]: child.as_child[1], **child.descendants}
        return found

    def _draft(self, output: str | None) -> Draft:
        whole = self.nodes.copy()
        if output or not whole.has_nodes:
            whole.sink(self.sink, inputs={output: self.returned} if output else {})
        return whole.draft()._replace(children=tuple(self.descendants.items()), types=self)

    def inputs_as_json(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Raises `BadValue` for one that does not fit. An unknown name is left for the ports to refuse."""
        known = self.interface.parameters
        return {name: data for name, (data, _) in self.files.items()} | {
            name: self.interface.codec(name).accept(value, f"input {name!r}") if name in known else value
            for name, value in inputs.items()
        }

    def typed_item(self, name: str, item: Item[Any, Any]) -> Item[Any, Any]:
        """An item of the loop or the loop's body with this id, with the types that the workflow gave it."""
        for loop, (body, items) in self.loops.items():
            if name in (loop, body):
                value = None if item.value is None else self.result_of(body).load(item.value, "a result")
                return replace(item, item=items.load(item.item, "an item"), value=value)
        for child in dict.fromkeys(self.children.values()):
            if (typed := child.typed_item(name, item)) is not item:
                return typed
        return item

    def result_of(self, node: str) -> Codec:
        child = self.children.get(node)
        return child.returns if child else self.callees[node].interface.returns
