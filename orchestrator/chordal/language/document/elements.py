"""The elements of a document. Their annotations are HarnessXML's schema, which `schema` reads from them.

- A field that holds elements is a child, and any other is an attribute. Children come in the fields' order.
- Its XML name is its own in camel case, unless a string annotates it. `"a/b"` is each `<b>` inside an `<a>`.
- An attribute's text is read by the function that annotates it, or else by its type.
- `ignores` names what is checked and then dropped, since it has no bearing on a run.

Every field has a default, so that a faulty document can still be checked. The fields' names and order are
hashed into the graph fingerprint, so they must not change. A field that is added later is `UNSET` by default,
which leaves it out.
"""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, TypeVar, cast

import msgspec

from chordal.language.document import datatypes
from chordal_shared.model.plan import Expression, NodeType
from chordal_shared.policy import Classification

HARNESS_NAMESPACE = "https://harnessxml.com/spec/1.0"
CHORDAL_NAMESPACE = "urn:chordal:1"
CONTROL_TYPES = frozenset({"decision", "loop", "parallel", "barrier", "subworkflow", "wait"})
REQUIRED, MAY_BE_EMPTY = object(), object()

T = TypeVar("T")
Required = Annotated[T, REQUIRED]
Identifier = Annotated[str, datatypes.identifier]
Trimmed = Annotated[str, datatypes.trimmed]
Positive = Annotated[int, datatypes.positive]
Seconds = Annotated[float, datatypes.duration]
EdgeType = Literal["control", "data", "dependency", "error", "compensation"]
LoopKind = Literal["forEach", "while", "until", "times"]
ResourceType = Literal["model", "compute", "datastore", "queue", "device", "service", "secretstore"]
ArtifactType = Literal["dataset", "model", "document", "image", "binary", "config", "log", "report"]


class TagIndex(int):
    """How many start tags come before an element's. Lines and columns are worked out only for findings."""

    __slots__ = ()


class Description:
    """The text of a `<description>`. It is no `str`, so that the fingerprint can leave it out."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


class ExpressionText:
    """An attribute that may hold `${ }`. Validation fills in `compiled`."""

    __slots__ = ("compiled", "text")
    is_condition = False

    def __init__(self, text: str) -> None:
        self.text = text
        self.compiled: Expression | None = None


class ConditionText(ExpressionText):
    """An attribute that must be a single `${ }`."""

    __slots__ = ()
    is_condition = True


class Element(msgspec.Struct, gc=False):
    ignores: ClassVar[tuple[str, ...]] = ()
    at: TagIndex


class PropertyElement(Element):
    name: Required[Identifier] = ""
    value: Required[str] = ""


class PortElement(Element):
    name: Required[Identifier] = ""
    type: Annotated[str | None, datatypes.type_name] = None
    required: bool = True
    default: ExpressionText | None = None
    value: ExpressionText | None = None
    description: Description | None = None


class PermissionElement(Element):
    action: Required[str] = ""
    resource: Required[str] = ""


class SecurityElement(Element):
    principal: str | None = None
    classification: Classification | None = None
    isolation: str | None = None
    permissions: Annotated[Sequence[PermissionElement], "permission"] = ()


class NamedElement(Element):
    name: Annotated[Required[str], datatypes.queue_name] = ""


class VariableElement(Element):
    name: Annotated[Required[str], datatypes.variable_name] = ""


class PriorityElement(Element):
    level: Required[Literal["high", "normal", "low"]] = "normal"


class RequestElement(Element):
    cpus: Annotated[int | None, datatypes.cpus] = None
    memory: Annotated[int | None, datatypes.memory] = None


class LimitElement(NamedElement):
    key: ExpressionText | None = None
    concurrency: Positive | None = None
    rate: Positive | None = None
    per: Seconds | None = None
    weight: ExpressionText | msgspec.UnsetType = msgspec.UNSET
    unit: Annotated[str | msgspec.UnsetType, datatypes.identifier] = msgspec.UNSET


class CacheElement(Element):
    enabled: bool = True


class EffectsElement(Element):
    network: Element | None = None
    files: Element | None = None
    services: Annotated[Sequence[NamedElement], "service"] = ()


class EnvironmentElement(Element):
    image: Annotated[str | None, datatypes.not_empty] = None
    variables: Annotated[Sequence[VariableElement], "variable"] = ()
    packages: Annotated[Sequence[NamedElement], "package"] = ()


class ItemsElement(Element):
    key: ExpressionText | None = None
    ordered_by: ExpressionText | None = None
    max_failures: Annotated[str | None, datatypes.count_or_share] = None


class RetryElement(Element):
    max_attempts: Annotated[Required[int], datatypes.attempts] = 1
    backoff: Literal["none", "fixed", "linear", "exponential"] = "exponential"
    initial_delay: Seconds = 1.0
    max_delay: Seconds | None = None
    multiplier: Annotated[float, datatypes.decimal] = 2.0
    jitter: bool = True
    retry_on: Annotated[tuple[str, ...] | None, datatypes.words] = None


class SafeRetryElement(RetryElement):
    except_on: Annotated[tuple[str, ...] | None, datatypes.words] = None


class ApproverElement(Element):
    name: Required[ExpressionText | None] = None


Approvers = Annotated[Sequence[ApproverElement], "approver"]


class EscalationElement(Element):
    after: Required[Seconds] = 0.0
    approvers: Approvers = ()


class ApprovalElement(Element):
    allow_submitter: bool = False
    on_refusal: Literal["fail", "continue"] = "fail"
    approvers: Approvers = ()
    escalations: Annotated[Sequence[EscalationElement], "escalation"] = ()

    @property
    def all_approvers(self) -> list[ApproverElement]:
        return [*self.approvers, *(each for escalation in self.escalations for each in escalation.approvers)]


class ExtensionElement(Element):
    """Any vendor's `<extension>`. Only Chordal's own has its children read."""

    namespace: Required[Trimmed] = ""
    required: bool = False
    queue: NamedElement | None = None
    priority: PriorityElement | None = None
    limits: Annotated[Sequence[LimitElement], "limit"] = ()
    cache: CacheElement | None = None
    effects: EffectsElement | None = None
    environment: EnvironmentElement | None = None
    request: RequestElement | msgspec.UnsetType = msgspec.UNSET
    items: ItemsElement | msgspec.UnsetType = msgspec.UNSET
    retry: SafeRetryElement | msgspec.UnsetType = msgspec.UNSET
    approval: ApprovalElement | msgspec.UnsetType = msgspec.UNSET


Extensions = Annotated[Sequence[ExtensionElement], "extension"]
Properties = Annotated[Sequence[PropertyElement], "property"]


class CredentialElement(Element):
    ref: Required[str] = ""
    store: str | None = None


class ResourceElement(Element):
    ignores = ("description",)
    id: Required[Identifier] = ""
    type: Required[ResourceType] = cast(ResourceType, "")
    name: str | None = None
    provider: str | None = None
    uri: Trimmed | None = None
    properties: Properties = ()
    credential: CredentialElement | None = None
    extensions: Extensions = ()


class ArtifactElement(Element):
    ignores = ("description",)
    id: Required[Identifier] = ""
    type: Required[ArtifactType] = cast(ArtifactType, "")
    name: str | None = None
    uri: Trimmed | None = None
    media_type: str | None = None
    digest: str | None = None
    classification: Classification | None = None
    properties: Properties = ()
    extensions: Extensions = ()


class RefElement(Element):
    ref: Required[Identifier] = ""


class ResourceRefElement(RefElement):
    role: str | None = None


class ArtifactRefElement(RefElement):
    direction: Literal["in", "out", "inout"] = "in"


class GuardElement(Element):
    when: Required[ConditionText | None] = None


class TimeoutElement(Element):
    duration: Required[Seconds] = 0.0
    on_timeout: Literal["fail", "skip", "retry"] = "fail"


class CaseElement(GuardElement):
    to: Required[Identifier] = ""


class OtherwiseElement(CaseElement):
    when: None = None


class CasesElement(Element):
    cases: Annotated[Required[Sequence[CaseElement]], "case"] = ()
    otherwise: OtherwiseElement | None = None

    def in_order(self) -> list[CaseElement]:
        return [*self.cases, self.otherwise] if self.otherwise else [*self.cases]


class LoopElement(Element):
    kind: Required[LoopKind] = cast(LoopKind, "")
    over: ExpressionText | None = None
    condition: Annotated[ConditionText | None, "while"] = None
    count: Positive | None = None
    var: Identifier = "item"
    index_var: Identifier = "index"
    max_iterations: Required[Positive] = 0
    max_concurrency: Positive = 1
    on_item_failure: Literal["fail", "continue", "break"] = "fail"
    body: Required[RefElement | None] = None


class SubworkflowElement(Element):
    href: Required[Trimmed] = ""
    digest: str | None = None
    spec_version: Annotated[str | None, datatypes.child_version] = None


class WaitElement(Element):
    duration: Seconds | None = None
    until: ConditionText | None = None
    event: str | None = None


class NodeElement(Element):
    ignores = ("name", "description")
    id: Required[Identifier] = ""
    type: Required[NodeType] = cast(NodeType, "")
    impl: str | None = None
    idempotent: bool = True
    join_policy: Literal["all", "any", "quorum"] = "all"
    quorum: Positive | None = None
    compensates: Identifier | None = None
    inputs: Annotated[Sequence[PortElement], "inputs/input"] = ()
    outputs: Annotated[Sequence[PortElement], "outputs/output"] = ()
    config: Annotated[Sequence[PropertyElement], "config/property"] = ()
    resource_refs: Annotated[Sequence[ResourceRefElement], "resourceRef"] = ()
    artifact_refs: Annotated[Sequence[ArtifactRefElement], "artifactRef"] = ()
    guard: GuardElement | None = None
    retry: RetryElement | None = None
    timeout: TimeoutElement | None = None
    cases: CasesElement | None = None
    loop: LoopElement | None = None
    subworkflow: SubworkflowElement | None = None
    wait: WaitElement | None = None
    security: SecurityElement | None = None
    extensions: Extensions = ()

    @property
    def step(self) -> str | None:
        """The name of the step that it runs, if it runs one."""
        if self.type in CONTROL_TYPES:
            return None
        return self.impl or ("chordal.inference" if self.type == "inference" else None)

    @property
    def retry_policy(self) -> RetryElement | None:
        """Its `<retry>`, or else the safe one in its extension."""
        return self.retry or next((each.retry for each in self.extensions if each.retry), None)

    @property
    def approval(self) -> ApprovalElement | None:
        return next((each.approval for each in self.extensions if each.approval), None)

    @property
    def is_answered_in_text(self) -> bool:
        """Whether its outputs may be typed on a command line or into a form."""
        return self.type in ("human", "wait") or (self.type == "source" and not self.impl)

    @property
    def may_be_skipped(self) -> bool:
        return bool(self.guard or (self.timeout and self.timeout.on_timeout == "skip"))


class EdgeElement(Element):
    ignores = ("description",)
    id: Identifier | None = None
    source: Annotated[Required[Identifier], "from"] = ""
    target: Annotated[Required[Identifier], "to"] = ""
    type: EdgeType = "control"
    from_port: Identifier | None = None
    to_port: Identifier | None = None
    condition: ConditionText | None = None
    extensions: Extensions = ()

    @property
    def label(self) -> str:
        return f"edge '{self.id}'" if self.id else f"edge '{self.source}' -> '{self.target}'"


class DocumentElement(Element):
    ignores = ("name", "metadata")
    id: Required[Identifier] = ""
    spec_version: Annotated[Required[str], datatypes.spec_version] = ""
    entry: Identifier | None = None
    security: SecurityElement | None = None
    resources: Annotated[Sequence[ResourceElement], "resources/resource"] = ()
    artifacts: Annotated[Sequence[ArtifactElement], "artifacts/artifact"] = ()
    nodes: Annotated[Required[Sequence[NodeElement]], "nodes/node"] = ()
    edges: Annotated[Sequence[EdgeElement], "edges/edge", MAY_BE_EMPTY] = ()
    extensions: Extensions = ()
