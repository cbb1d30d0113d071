"""Builds a workflow in Python and writes it as HarnessXML."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack

from chordal.authoring import operators, writer
from chordal.authoring.markup import XmlElement
from chordal.authoring.node_ports import input_port, output_ports, refuse_unused
from chordal.authoring.operators import Condition, Expr, Output, as_condition
from chordal.authoring.options import checked, require, several
from chordal.authoring.parts import (
    Approvers,
    Defaults,
    Environment,
    Escalation,
    ForEachOptions,
    Limit,
    LoopOptions,
    NodeOptions,
    Port,
    Retry,
    Security,
)
from chordal.authoring.writer import add, condition, duration, element
from chordal.language.document.elements import HARNESS_NAMESPACE, EdgeType
from chordal_shared.durations import Duration
from chordal_shared.errors import Refused
from chordal_shared.model.plan import APPROVED, DECIDED_BY
from chordal_shared.policy import Classification

if TYPE_CHECKING:
    from chordal.authoring.mistakes import Draft

__all__ = [
    "Environment",
    "Escalation",
    "Expr",
    "Limit",
    "Node",
    "Output",
    "Port",
    "Retry",
    "Security",
    "Workflow",
]

Step = str | Callable[..., Any]
"""A step's name, or a function decorated with `@step`."""
Following = TypeVar("Following", bound="Node | Sequence[Node]")
Part = TypeVar("Part", "Node", Output)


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
        for target in _nodes(following, "what follows >>"):
            self.workflow.edge(self, target)
        return following

    def __rrshift__(self, earlier: "Sequence[Node]") -> "Node":
        for source in _nodes(earlier, "what comes before >>"):
            self.workflow.edge(source, self)
        return self

    def on_error(self, handler: "Node | str", *, when: Condition | None = None) -> "Node":
        self.workflow.edge(self, handler, "error", when=when)
        return self

    def undone_by(self, compensator: "Node | str", *, when: Condition | None = None) -> "Node":
        self.workflow.edge(self, compensator, "compensation", when=when)
        return self


def _nodes(nodes: object, place: str) -> list[Node | str]:
    return several(nodes, Node | str, "a node or its id", place)


class Workflow:
    """A workflow being built. Wherever a node is asked for, its id will do, even before it is added.

    The result is validated like any other document, when it is planned or submitted.
    """

    def __init__(
        self, id: str, *, name: str | None = None, entry: str | None = None, **defaults: Unpack[Defaults]
    ) -> None:
        self.id = id
        self._attributes = {
            "xmlns": HARNESS_NAMESPACE,
            "id": id,
            "specVersion": "1.0",
            "name": name,
            "entry": entry,
        }
        self._defaults: Defaults = checked(defaults, Defaults, f"workflow '{id}'")
        self._sections = {name: element(name) for name in ("resources", "artifacts", "nodes", "edges")}
        self._nodes: dict[str, XmlElement] = {}
        self._led_to: set[str] = set()
        self._collections: dict[str, Output] = {}
        self._escaped: list[tuple[str, str, str]] = []

    def to_bytes(self) -> bytes:
        """The document. Raises `InvalidDocument` for a mistake that validation would only warn of."""
        draft = self.draft()
        draft.check()
        return draft.source

    def draft(self) -> "Draft":
        """The document, unchecked. It is for the planner, which checks it as it analyses it."""
        from chordal.authoring.mistakes import Draft

        root = element("harness", self._attributes)
        writer.add_security(root, self._defaults)
        sections = {name: section.copy() for name, section in self._sections.items()}
        for loop, collection in self._collections.items():
            if loop not in self._led_to:
                add(sections["edges"], "edge", {"from": collection.node, "to": loop})
        root.children += [
            section for name, section in sections.items() if section.children or name == "nodes"
        ]
        writer.add_extension(root, self._defaults)
        return Draft(f"Workflow({self.id!r})", root.as_document(), tuple(self._escaped))

    def copy(self) -> "Workflow":
        """The workflow so far, to be built on without changing this one."""
        made = copy.copy(self)
        vars(made).update({name: copy.copy(part) for name, part in vars(self).items()})
        made._sections = {name: section.copy() for name, section in self._sections.items()}
        return made

    @property
    def has_nodes(self) -> bool:
        return bool(self._nodes)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the document. Raises `InvalidDocument`, and writes nothing, unless it is valid."""
        (draft := self.draft()).validate(fspath(path))
        draft.save(path)

    def task(self, id: str, impl: Step, **options: Unpack[NodeOptions]) -> Node:
        return self._node(id, "task", options, impl)

    def transform(self, id: str, impl: Step | None = None, **options: Unpack[NodeOptions]) -> Node:
        return self._node(id, "transform", options, impl)

    def inference(
        self, id: str, impl: Step | None = None, *, model: str, **options: Unpack[NodeOptions]
    ) -> Node:
        """Adds a node that asks a model. `model` is the id of a resource of that type."""
        others = options.get("resources") or {}
        require(others, Mapping, "a dict", f"node '{id}': resources")
        if others.get("model", model) != model:
            raise Refused(f"node '{id}' is given two models, {model!r} and {others['model']!r}")
        options["resources"] = {"model": model, **others}
        return self._node(id, "inference", options, impl)

    def source(self, id: str, impl: Step | None = None, **options: Unpack[NodeOptions]) -> Node:
        """Adds a source. With no `impl`, its outputs are the run's inputs."""
        return self._node(id, "source", options, impl)

    def sink(self, id: str, impl: Step | None = None, **options: Unpack[NodeOptions]) -> Node:
        """Adds a sink, whose inputs are the run's outputs."""
        return self._node(id, "sink", options, impl)

    def human(self, id: str, impl: Step | None = None, **options: Unpack[NodeOptions]) -> Node:
        return self._node(id, "human", options, impl)

    def approval(
        self,
        id: str,
        impl: Step | None = None,
        *,
        approvers: Approvers | None = None,
        deadline: Duration | None = None,
        escalations: Escalation | Sequence[Escalation] = (),
        allow_submitter: bool = False,
        on_refusal: Literal["fail", "continue"] = "fail",
        **options: Unpack[NodeOptions],
    ) -> Node:
        """Adds a human node that is answered with `approved`, and gives the person's name as `decided_by`.

        A refusal fails it. `deadline` is another name for its `timeout`.
        """
        require(allow_submitter, bool, "True or False", f"node '{id}': allow_submitter")
        if deadline is not None and options.setdefault("timeout", deadline) != deadline:
            raise Refused(f"node '{id}' has both a deadline and a timeout, which are one thing")
        own = {APPROVED: Port(type="boolean"), DECIDED_BY: Port(type="string")}
        options["outputs"] = own | output_ports(options.get("outputs") or ())
        attributes = {"allowSubmitter": allow_submitter or None, "onRefusal": on_refusal}
        complete = partial(
            writer.add_approval, attributes=attributes, approvers=approvers, escalations=escalations
        )
        return self._node(id, "human", options, impl, complete=complete)

    def parallel(self, id: str, **options: Unpack[NodeOptions]) -> Node:
        return self._node(id, "parallel", options)

    def barrier(self, id: str, **options: Unpack[NodeOptions]) -> Node:
        return self._node(id, "barrier", options)

    def decision(
        self,
        id: str,
        cases: Mapping[Condition, Node | str],
        otherwise: Node | str | None = None,
        **options: Unpack[NodeOptions],
    ) -> Node:
        """Adds a decision, which chooses the first case that holds."""
        require(cases, Mapping, "a dict of conditions and nodes", f"decision '{id}': cases")
        written, tests = element("cases"), set[str]()
        for when, target in cases.items():
            test = as_condition(when, f"a case of decision '{id}'").written
            if test in tests:
                raise Refused(f"decision '{id}' has the case {test} twice")
            tests.add(test)
            add(written, "case", {"when": test, "to": self._lead_to(target)})
        if otherwise is not None:
            add(written, "otherwise", {"to": self._lead_to(otherwise)})
        return self._node(id, "decision", options, own=written)

    def wait(
        self,
        id: str,
        seconds: Duration | None = None,
        *,
        until: Condition | None = None,
        event: str | None = None,
        **options: Unpack[NodeOptions],
    ) -> Node:
        ends = {"duration": duration(seconds, f"wait '{id}'"), "until": condition(until, "until")}
        return self._node(id, "wait", options, own=element("wait", {**ends, "event": event}))

    def subworkflow(
        self, id: str, href: str, *, digest: str | None = None, **options: Unpack[NodeOptions]
    ) -> Node:
        written = element("subworkflow", {"href": href, "digest": digest})
        return self._node(id, "subworkflow", options, own=written)

    def for_each(
        self,
        id: str,
        over: Condition | Sequence[Any],
        body: Node | str,
        *,
        max_iterations: int,
        **options: Unpack[ForEachOptions],
    ) -> Node:
        """Adds a loop over items. It follows the node that gives them, unless something else leads to it."""
        if isinstance(over, Output):
            self._collections[id] = self._own(over)
        kinds = (str, Expr, list, tuple, range)
        require(over, kinds, "an output, an expression or a list", f"loop '{id}': over")
        collection = (Expr(over) if isinstance(over, str) else operators.as_expression(over)).written
        options = checked(options, ForEachOptions, f"node '{id}'")
        if "max_failures" in options:
            options.setdefault("on_item_failure", "continue")
        kind = {"kind": "forEach", "over": collection}
        return self._loop(id, kind, body, max_iterations, options, ForEachOptions)

    def repeat(self, id: str, count: int, body: Node | str, **options: Unpack[LoopOptions]) -> Node:
        return self._loop(id, {"kind": "times", "count": count}, body, count, options)

    def repeat_while(
        self,
        id: str,
        test: Condition,
        body: Node | str,
        *,
        max_iterations: int,
        **options: Unpack[LoopOptions],
    ) -> Node:
        kind = {"kind": "while", "while": condition(test, f"loop '{id}'")}
        return self._loop(id, kind, body, max_iterations, options)

    def repeat_until(
        self,
        id: str,
        test: Condition,
        body: Node | str,
        *,
        max_iterations: int,
        **options: Unpack[LoopOptions],
    ) -> Node:
        kind = {"kind": "until", "while": condition(test, f"loop '{id}'")}
        return self._loop(id, kind, body, max_iterations, options)

    def edge(
        self,
        source: Node | str,
        target: Node | str,
        type: EdgeType = "control",
        *,
        when: Condition | None = None,
        from_port: str | None = None,
        to_port: str | None = None,
    ) -> None:
        ends = {"from": self._id_of(source), "to": self._lead_to(target)}
        kind = {"type": None if type == "control" else type, "fromPort": from_port, "toPort": to_port}
        add(self._sections["edges"], "edge", {**ends, **kind, "condition": condition(when, "when")})

    def resource(
        self,
        id: str,
        type: str,
        *,
        provider: str | None = None,
        uri: str | None = None,
        properties: Mapping[str, Any] | None = None,
        credential: str | None = None,
        store: str | None = None,
    ) -> str:
        """Declares a resource and returns its id. `credential` names a secret in `store`, never holds it."""
        attributes = {"id": id, "type": type, "provider": provider, "uri": uri}
        written = add(self._sections["resources"], "resource", attributes)
        writer.add_properties(written, properties or {})
        if credential or store:
            add(written, "credential", {"ref": credential, "store": store})
        return id

    def artifact(
        self,
        id: str,
        type: str,
        *,
        uri: str | PathLike[str] | Expr | None = None,
        media_type: str | None = None,
        digest: str | None = None,
        classification: Classification | None = None,
        properties: Mapping[str, Any] | None = None,
    ) -> str:
        """Declares an artifact and returns its id. `${ }` in `uri` gives each item of a loop its own file."""
        attributes = {"id": id, "type": type, "uri": writer.address(uri), "mediaType": media_type}
        attributes |= {"digest": digest, "classification": classification}
        written = add(self._sections["artifacts"], "artifact", attributes)
        writer.add_properties(written, properties or {})
        return id

    def add_alike(self, id: str, earlier: str, feeds: Mapping[str, Output]) -> None:
        """Adds a node that differs from an earlier one only by its id and the sources of its data edges.

        That is several times quicker than writing it anew. Nothing is checked, so the names must be valid.
        """
        self._nodes[id] = made = self._nodes[earlier].copy()
        made.attributes = made.attributes.replace(f' id="{earlier}"', f' id="{id}"', 1)
        self._sections["nodes"].children.append(made)
        for name, source in feeds.items():
            self._led_to.add(id)
            ends = f' from="{source.node}" to="{id}" type="data" fromPort="{source.port}" toPort="{name}"'
            self._sections["edges"].children.append(XmlElement("edge", ends))

    def _lead_to(self, target: Node | str) -> str:
        self._led_to.add(id := self._id_of(target))
        return id

    def _id_of(self, node: Node | str) -> str:
        require(node, Node | str, "a node or its id", "an edge's end, a case's target or a loop's body")
        return node if isinstance(node, str) else self._own(node).id

    def _own(self, part: Part) -> Part:
        """Refuses another workflow's node, which would be taken for the one here that has the same id."""
        if (part.workflow.id if isinstance(part, Node) else part.workflow) not in (self.id, None):
            raise Refused(f"{part!r} belongs to another workflow than '{self.id}'")
        return part

    def _loop(
        self,
        id: str,
        kind: dict[str, Any],
        body: Node | str,
        bound: int,
        options: LoopOptions,
        known: type = LoopOptions,
    ) -> Node:
        names = {
            "var": options.pop("var", None),
            "indexVar": options.pop("index_var", None),
            "maxIterations": bound,
            "maxConcurrency": options.pop("max_concurrency", None),
            "onItemFailure": options.pop("on_item_failure", None),
        }
        written = element("loop", kind | names)
        add(written, "body", {"ref": self._lead_to(body)})
        return self._node(id, "loop", options, own=written, known=known)

    def _node(
        self,
        id: str,
        type: str,
        options: NodeOptions,
        impl: Step | None = None,
        own: XmlElement | None = None,
        known: type = NodeOptions,
        complete: Callable[[XmlElement], None] | None = None,
    ) -> Node:
        options = checked(options, known, f"node '{id}'")
        if id in self._nodes:
            raise Refused(f"workflow '{self.id}' already has a node '{id}'", code="HX-1101")
        try:
            inputs = {name: input_port(name, given) for name, given in options.get("inputs", {}).items()}
            outputs = output_ports(options.get("outputs", ()))
            if impl is None and type not in ("inference", "task", "transform"):
                refuse_unused(type, inputs, options)
            attributes = {"id": id, "type": type, "impl": _step_name(impl)}
            written = writer.node(attributes, inputs, outputs, options, own)
            if complete:
                complete(written)
            for name, port in inputs.items():
                self._connect(id, name, port)
            for earlier in _nodes(options.get("after", ()), "after"):
                self.edge(earlier, id)
        except Refused as problem:
            raise Refused(f"node '{id}': {problem.message}", code=problem.code) from None
        self._sections["nodes"].children.append(written)
        self._nodes[id] = written
        return Node(self, id, outputs)

    def _connect(self, node: str, name: str, port: Port) -> None:
        if isinstance(port.value, Output):
            source = self._own(port.value)
            self.edge(source.node, node, "data", when=port.when, from_port=source.port, to_port=name)
        elif isinstance(port.value, str | list | tuple | Mapping) and "${" in writer.literal(port.value):
            self._escaped.append((node, name, writer.literal(port.value)))


def _step_name(impl: Step | None) -> str | None:
    name = impl if impl is None or isinstance(impl, str) else getattr(impl, "name", impl)
    if name is None or isinstance(name, str):
        return name
    raise Refused(f"{impl!r} is not a step: decorate it with @step, or give a step's name")
