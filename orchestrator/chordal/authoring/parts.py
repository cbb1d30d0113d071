"""The pieces that a `Workflow` is built from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypedDict

from chordal.authoring.operators import Condition
from chordal_shared.durations import Duration
from chordal_shared.policy import Classification

NOTHING: Any = object()


@dataclass(frozen=True)
class Port:
    """A port in full. `value` is a literal, an `Expr`, or an `Output`: a data edge, taken `when` it holds."""

    value: Any = NOTHING
    type: str | None = None
    default: Any = NOTHING
    required: bool = True
    description: str | None = None
    when: Condition | None = None


@dataclass(frozen=True)
class Retry:
    max_attempts: int
    backoff: Literal["none", "fixed", "linear", "exponential"] | None = None
    initial_delay: Duration | None = None
    max_delay: Duration | None = None
    multiplier: float | None = None
    jitter: bool | None = None
    on: Sequence[str] | None = None
    except_on: Sequence[str] | None = None
    """Error classes that are not retried. Only a `safe_retry` can have them."""


Approvers = Condition | Sequence[Condition]
"""A name, an `Expr` or `Output` that gives a name or a list of names, or a list of those."""


@dataclass(frozen=True)
class Escalation:
    """If an approval is still open `after` this long, the webhook is told, and `to` may answer it too."""

    after: Duration
    to: Approvers = ()


@dataclass(frozen=True)
class Limit:
    name: str
    concurrency: int | None = None
    rate: int | None = None
    per: Duration | None = None
    key: Condition | None = None
    weight: Condition | int | None = None
    """How much of the rate a step is expected to take. What it charges in `unit` then corrects that."""
    unit: str | None = None
    """By default `tokens`."""


@dataclass(frozen=True)
class Environment:
    variables: Sequence[str] = ()
    packages: Sequence[str] = ()
    image: str | None = None


@dataclass(frozen=True)
class Security:
    """Who a node runs as, and what it may do. `permissions` are pairs of action and resource."""

    principal: str | None = None
    classification: Classification | None = None
    isolation: str | None = None
    permissions: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True)
class Resource:
    """A remote system that a typed workflow's step uses. `credential` names a secret, and never holds it."""

    id: str
    type: str = "service"
    uri: str | None = None
    provider: str | None = None
    properties: Mapping[str, Any] | None = None
    credential: str | None = None
    store: str | None = None


class AddedNode(Protocol):
    """A `Node`, as a workflow's methods return it."""

    id: str


class Defaults(TypedDict, total=False):
    """What can be set on a node, or on the workflow for all of its nodes."""

    security: Security
    queue: str
    priority: Literal["high", "normal", "low"]
    cpus: float
    memory: str | int
    limits: Sequence[Limit]
    cache: bool
    effects: Sequence[str]
    environment: Environment


class NodeOptions(Defaults, total=False):
    """What any node takes. `outputs` is a list of names, or maps each name to a type or a `Port`."""

    inputs: Mapping[str, Any]
    outputs: Mapping[str, str | Port | None] | Sequence[str]
    config: Mapping[str, Any]
    after: AddedNode | str | Sequence[AddedNode | str]
    when: Condition
    join: Literal["all", "any"] | int
    idempotent: bool
    retry: Retry | int
    safe_retry: Retry | int
    timeout: Duration
    on_timeout: Literal["fail", "skip", "retry"]
    resources: Mapping[str, str]
    artifacts: Mapping[str, Literal["in", "out", "inout"]]
    name: str
    description: str


class LoopOptions(NodeOptions, total=False):
    var: str
    index_var: str
    max_concurrency: int
    on_item_failure: Literal["fail", "continue", "break"]


class ItemOptions(TypedDict, total=False):
    """`key` and `ordered_by` are the name of a field of the item, or an `Expr` of the item."""

    key: Condition
    ordered_by: Condition
    max_failures: int | str


class ForEachOptions(LoopOptions, ItemOptions, total=False):
    pass
