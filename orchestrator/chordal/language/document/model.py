"""A document as it was written. Every field has a default, so that a faulty one can still be checked."""

from collections.abc import Sequence
from typing import Literal, cast

import msgspec

from chordal_shared.model.plan import Expression, NodeType

HARNESS_NAMESPACE = "https://harnessxml.com/spec/1.0"
CHORDAL_NAMESPACE = "urn:chordal:1"

EdgeType = Literal["control", "data", "dependency", "error", "compensation"]
LoopKind = Literal["forEach", "while", "until", "times"]


class TagIndex(int):
    """How many start tags come before an element's. Lines and columns are worked out only for findings."""

    __slots__ = ()


class Remark:
    """Text that has no bearing on what the workflow does."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


class Formula:
    """An attribute that may hold `${ }`. Validation fills in `compiled`."""

    __slots__ = ("compiled", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        self.compiled: Expression | None = None


class Element(msgspec.Struct, gc=False):
    at: TagIndex


class Property(Element):
    name: str = ""
    value: str = ""


class Port(Element):
    name: str = ""
    type: str | None = None
    required: bool = True
    default: Formula | None = None
    value: Formula | None = None
    description: Remark | None = None


class Permission(Element):
    action: str = ""
    resource: str = ""


class Security(Element):
    principal: str | None = None
    classification: str | None = None
    isolation: str | None = None
    permissions: Sequence[Permission] = ()


class Named(Element):
    name: str = ""


class Priority(Element):
    level: Literal["high", "normal", "low"] = "normal"


class Limit(Element):
    name: str = ""
    key: Formula | None = None
    concurrency: int | None = None
    rate: int | None = None
    per: float | None = None


class Switch(Element):
    enabled: bool = True


class Effects(Element):
    network: Element | None = None
    files: Element | None = None
    services: Sequence[Named] = ()


class Environment(Element):
    image: str | None = None
    variables: Sequence[Named] = ()
    packages: Sequence[Named] = ()


class Extension(Element):
    """Only Chordal's own extension has its content read."""

    namespace: str = ""
    required: bool = False
    queue: Named | None = None
    priority: Priority | None = None
    limits: Sequence[Limit] = ()
    cache: Switch | None = None
    effects: Effects | None = None
    environment: Environment | None = None


class Credential(Element):
    ref: str = ""
    store: str | None = None


class Resource(Element):
    id: str = ""
    type: str = ""
    name: str | None = None
    provider: str | None = None
    uri: str | None = None
    properties: Sequence[Property] = ()
    credential: Credential | None = None
    extensions: Sequence[Extension] = ()


class Artifact(Element):
    id: str = ""
    type: str = ""
    name: str | None = None
    uri: str | None = None
    media_type: str | None = None
    digest: str | None = None
    classification: str | None = None
    properties: Sequence[Property] = ()
    extensions: Sequence[Extension] = ()


class ResourceRef(Element):
    ref: str = ""
    role: str | None = None


class ArtifactRef(Element):
    ref: str = ""
    direction: str = "in"


class Guard(Element):
    when: Formula | None = None


class Retry(Element):
    max_attempts: int = 1
    backoff: Literal["none", "fixed", "linear", "exponential"] = "exponential"
    initial_delay: float = 1.0
    max_delay: float | None = None
    multiplier: float = 2.0
    jitter: bool = True
    retry_on: tuple[str, ...] | None = None


class Timeout(Element):
    duration: float = 0.0
    on_timeout: Literal["fail", "skip", "retry"] = "fail"


class Case(Element):
    when: Formula | None = None
    to: str = ""


class Cases(Element):
    cases: Sequence[Case] = ()
    otherwise: Case | None = None

    def in_order(self) -> list[Case]:
        return [*self.cases, self.otherwise] if self.otherwise else [*self.cases]


class Body(Element):
    ref: str = ""


class Loop(Element):
    kind: LoopKind = cast(LoopKind, "")
    over: Formula | None = None
    condition: Formula | None = None
    count: int | None = None
    var: str = "item"
    index_var: str = "index"
    max_iterations: int = 0
    max_concurrency: int = 1
    on_item_failure: Literal["fail", "continue", "break"] = "fail"
    body: Body | None = None


class Subworkflow(Element):
    href: str = ""
    digest: str | None = None
    spec_version: str | None = None


class Wait(Element):
    duration: float | None = None
    until: Formula | None = None
    event: str | None = None


class Node(Element):
    id: str = ""
    type: NodeType = cast(NodeType, "")
    impl: str | None = None
    idempotent: bool = True
    join_policy: Literal["all", "any", "quorum"] = "all"
    quorum: int | None = None
    compensates: str | None = None
    inputs: Sequence[Port] = ()
    outputs: Sequence[Port] = ()
    config: Sequence[Property] = ()
    resource_refs: Sequence[ResourceRef] = ()
    artifact_refs: Sequence[ArtifactRef] = ()
    guard: Guard | None = None
    retry: Retry | None = None
    timeout: Timeout | None = None
    cases: Cases | None = None
    loop: Loop | None = None
    subworkflow: Subworkflow | None = None
    wait: Wait | None = None
    security: Security | None = None
    extensions: Sequence[Extension] = ()

    @property
    def step(self) -> str | None:
        """The name of the step that it calls, if it calls one."""
        if self.type in CONTROL_TYPES:
            return None
        return self.impl or ("chordal.inference" if self.type == "inference" else None)

    @property
    def is_answered_in_text(self) -> bool:
        """Whether its outputs may be typed on a command line or into a form."""
        return self.type in ("human", "wait") or (self.type == "source" and not self.impl)


CONTROL_TYPES = frozenset({"decision", "loop", "parallel", "barrier", "subworkflow", "wait"})


class Edge(Element):
    id: str | None = None
    source: str = ""
    target: str = ""
    type: EdgeType = "control"
    from_port: str | None = None
    to_port: str | None = None
    condition: Formula | None = None
    extensions: Sequence[Extension] = ()

    @property
    def label(self) -> str:
        return f"edge '{self.id}'" if self.id else f"edge '{self.source}' -> '{self.target}'"


class Document(Element):
    id: str = ""
    spec_version: str = ""
    entry: str | None = None
    security: Security | None = None
    resources: Sequence[Resource] = ()
    artifacts: Sequence[Artifact] = ()
    nodes: Sequence[Node] = ()
    edges: Sequence[Edge] = ()
    extensions: Sequence[Extension] = ()
