"""The immutable plan: a validated document with every graph question already answered.

The planner guarantees that `links` and `awaits` together form an acyclic graph, so every node of a
run is settled in the end, by running or by being found unreachable.
"""

from typing import Any, Literal

import msgspec

PLAN_FORMAT = 1
MOST_IN_A_WRITE = 500
"""How many operations one write may start or stop. The rest are left to deferred tasks."""

NodeType = Literal[
    "task",
    "inference",
    "transform",
    "decision",
    "loop",
    "parallel",
    "barrier",
    "subworkflow",
    "source",
    "sink",
    "wait",
    "human",
]
LinkKind = Literal["control", "data", "dependency", "error", "case", "invariant"]
FORWARD = ("control", "data", "dependency")
"""The kinds of edge, and so of link, that lead on from a success."""
APPROVED, DECIDED_BY = "approved", "decided_by"
"""The outputs of an approval: the answer, and the name of the person who gave it."""
FAILED_INDEXES, RESULTS = "failed", "results"
"""The outputs that a loop fills itself, unless its body has one of the same name."""


class Model(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The base of a plan's parts. They hold no reference cycles, so the collector need not walk them."""


class Expression(Model, frozen=True):
    """A parsed expression. `tree` is plain JSON, with names resolved and constants folded in."""

    source: str
    tree: Any


class Link(Model, frozen=True):
    """One way into a node.

    A `case` link stands for all of a decision's cases that name the node. An `invariant` link is on
    an outermost loop and repeats a data link of one of its members, which must resolve first.
    """

    kind: LinkKind
    source: str
    condition: Expression | None = None
    awaits: tuple[str, ...] = ()
    """Top-level nodes that the condition reads, other than the source."""
    from_port: str | None = None
    to_port: str | None = None
    required: bool = False
    """Feeds a required input that has no default."""
    bypassed: bool = False
    """A handler path of the source also leads here, so its failure does not block an `all` join."""


class Port(Model, frozen=True):
    """An input or an output of a node.

    An input takes its data link, else `value`, else `default`. Literals are constant expressions.
    """

    name: str
    type: str | None = None
    required: bool = True
    value: Expression | None = None
    default: Expression | None = None
    description: str | None = None


class Retry(Model, frozen=True):
    max_attempts: int
    backoff: Literal["none", "fixed", "linear", "exponential"] = "exponential"
    initial_delay: float = 1.0
    max_delay: float | None = None
    multiplier: float = 2.0
    jitter: bool = True
    retry_on: tuple[str, ...] | None = None
    except_on: tuple[str, ...] = ()
    safe: bool = False
    """It suits a step that is not idempotent too, which is tried again only if it provably did nothing."""


class Timeout(Model, frozen=True):
    seconds: float
    action: Literal["fail", "skip", "retry"] = "fail"


class Route(Model, frozen=True):
    """A case, an error edge or a compensation edge, as seen from its source."""

    target: str
    condition: Expression | None = None


class Loop(Model, frozen=True):
    kind: Literal["forEach", "while", "until", "times"]
    body: str
    max_iterations: int
    over: Expression | None = None
    condition: Expression | None = None
    count: int | None = None
    var: str = "item"
    index_var: str = "index"
    max_concurrency: int = 1
    on_item_failure: Literal["fail", "continue", "break"] = "fail"
    key: Expression | None = None
    ordered_by: Expression | None = None
    """It and `key` read nothing but the item."""
    max_failures: str | None = None
    """A count, or a share of the items such as `0.5%`. It is set only with `continue`."""

    @property
    def outlasts_failures(self) -> bool:
        """Whether it goes on however many items fail."""
        return self.on_item_failure == "continue" and self.max_failures in (None, "100%")


class Wait(Model, frozen=True):
    seconds: float | None = None
    event: str | None = None
    until: Expression | None = None
    watches: tuple[str, ...] = ()
    """Top-level nodes that `until` reads. They are not in the node's `awaits`."""


class Escalation(Model, frozen=True):
    after: float
    approvers: tuple[Expression, ...] = ()


class Approval(Model, frozen=True):
    """Who may answer a `human` node. An expression gives a name or a list. With none, anybody may."""

    approvers: tuple[Expression, ...] = ()
    escalations: tuple[Escalation, ...] = ()
    allow_submitter: bool = False
    on_refusal: Literal["fail", "continue"] = "fail"


class Subworkflow(Model, frozen=True):
    """A child document, at `Plan.graphs[graph]`. If it could not be pinned, `problem` says why (HX-4109)."""

    href: str
    graph: int | None = None
    problem: str | None = None


class Security(Model, frozen=True):
    principal: str | None = None
    classification: str | None = None
    isolation: str | None = None
    permissions: tuple[tuple[str, str], ...] = ()
    """Pairs of action and resource."""


class Resource(Model, frozen=True):
    id: str
    type: str
    name: str | None = None
    provider: str | None = None
    uri: str | None = None
    properties: dict[str, str] = {}
    credential_ref: str | None = None
    credential_store: str | None = None


class Artifact(Model, frozen=True):
    """A declared file or object. A relative `uri` has been resolved against the document."""

    id: str
    type: str
    name: str | None = None
    uri: str | None = None
    media_type: str | None = None
    digest: str | None = None
    classification: str | None = None
    properties: dict[str, str] = {}


class Limit(Model, frozen=True):
    """A fleet-wide limit. Operations with the same `name` and the same value of `key` share it."""

    name: str
    key: Expression | None = None
    concurrency: int | None = None
    rate: int | None = None
    per: float = 1.0
    weight: Expression | None = None
    """How much of the rate a step is expected to take. What it charges in `unit` then corrects that."""
    unit: str = "tokens"


class Environment(Model, frozen=True):
    variables: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    image: str | None = None


class Node(Model, frozen=True):
    """A node of a graph, with its edges as the rules need them."""

    id: str
    type: NodeType
    impl: str | None = None
    """Set only where a step runs. An inference node with none has `chordal.inference`."""
    idempotent: bool = True
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    config: dict[str, str] = {}
    guard: Expression | None = None
    retry: Retry | None = None
    """Dropped by the planner from a loop or subworkflow that holds a non-idempotent node."""
    timeout: Timeout | None = None

    flows: bool = True
    """Has an operation at the top level. False for a pure loop body, body handler or compensator."""
    entry: bool = False
    """Needs no link to start. It keeps only its `invariant` links."""
    quorum: int | None = None
    """How many satisfied links open the join: None for `all`, 1 for `any`."""
    links: tuple[Link, ...] = ()
    """Without a loop's link to its body, and without error edges that point backwards or leave a body."""
    awaits: tuple[str, ...] = ()
    """Top-level nodes read by its expressions, its routes' conditions and those of its members."""
    owners: tuple[str, ...] = ()
    """The loops that run it, as their body or as a handler of their body, earliest first."""
    sources: int = 0
    """How many nodes list it in `targets`."""
    targets: tuple[str, ...] = ()
    """Each node, once, whose `links`, links' `awaits`, `awaits` or `owners` name this one."""
    watchers: tuple[str, ...] = ()
    """The wait nodes whose `watches` name this one."""
    losers: tuple[str, ...] = ()
    """For an `any` join: nodes whose every forward path ends here and which feed no required input."""

    cases: tuple[Route, ...] = ()
    """In document order; `otherwise` is last and has no condition."""
    handlers: tuple[Route, ...] = ()
    """Error edges, without those that point backwards."""
    compensators: tuple[Route, ...] = ()
    loop: Loop | None = None
    wait: Wait | None = None
    subworkflow: Subworkflow | None = None
    approval: Approval | None = None

    resources: tuple[tuple[str, str], ...] = ()
    """Pairs of role and resource id. The role defaults to the id."""
    artifacts: tuple[tuple[str, str], ...] = ()
    """Pairs of artifact id and direction."""
    addresses: dict[str, Expression] = {}
    """For each artifact whose `uri` holds `${ }`: a `text` tree of literal text and values by turns."""
    security: Security | None = None
    """The document's settings with the node's laid over them."""

    queue: str = "default"
    priority: Literal["high", "normal", "low"] = "normal"
    millicpus: int = 0
    memory: int = 0
    """It and `millicpus` take the place of what the step's code requests."""
    limits: tuple[Limit, ...] = ()
    cache: bool = False
    effects: tuple[str, ...] | None = None
    """What it declares that it touches: `network`, `files` or `service:NAME`. None if undeclared."""
    environment: Environment | None = None


class Graph(Model, frozen=True):
    """One document. `nodes` is in document order."""

    id: str
    nodes: dict[str, Node]
    roots: tuple[str, ...]
    """The nodes with no `sources`."""
    inputs: dict[str, tuple[str, str]] = {}
    """Run input name to the source node and port that it becomes."""
    outputs: dict[str, tuple[str, str]] = {}
    """Run output name to the sink node and port that it comes from."""
    resources: dict[str, Resource] = {}
    artifacts: dict[str, Artifact] = {}


class Plan(Model, frozen=True):
    """All that a run follows. `graphs[0]` is the submitted document; the rest are its subworkflows."""

    format: int
    graphs: tuple[Graph, ...]
    graph_fingerprint: str
    fingerprint: str
