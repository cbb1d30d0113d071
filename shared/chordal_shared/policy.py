"""The operator's policy: what a document's `<security>` and declared effects are allowed to mean here."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, get_args

import msgspec

from chordal_shared.errors import Failure, Refused
from chordal_shared.model.plan import Graph, Node, Plan, Security
from chordal_shared.settings import BadSetting, Settings

EFFECT_DENIED = "CH-4201"
Classification = Literal["public", "internal", "confidential", "restricted"]
_RANK = {level: index for index, level in enumerate(get_args(Classification))}
_ISOLATING_STEPS = {"process": ("chordal.shell", "chordal.container"), "container": ("chordal.container",)}
_ADAPTER_EFFECTS = {
    "chordal.file": "files",
    **dict.fromkeys(("chordal.http", "chordal.postgres", "chordal.s3", "chordal.smtp"), "network"),
}
_FINDINGS_SHOWN = 10


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A table of the policy's file. A misspelt key is an error, or it could allow what it meant to deny."""


class Principal(_Table, frozen=True):
    """An identity that the operator says these workers have."""

    permissions: tuple[str, ...] = ()


class EffectRules(_Table, frozen=True):
    """Which effects are allowed, as patterns over `network`, `files` and `service:NAME`. No other is."""

    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    undeclared: Literal["allow", "deny"] = "deny"


class Policy(_Table, frozen=True):
    principals: dict[str, Principal] = {}
    permissions: tuple[str, ...] = ()
    """Granted to every node. Each is a pattern for the action, a space, and a pattern for the resource."""
    isolation: dict[str, tuple[str, ...]] = {}
    """For each level, patterns of the steps that give it on these workers."""
    clearance: Classification = "restricted"
    downgrade: Literal["warn", "deny"] = "warn"
    effects: EffectRules | None = None
    promotions: tuple[str, ...] | None = None
    """Patterns of the destinations that outputs may be promoted to. None allows any."""
    secret_stores: dict[str, str] = {}
    """A store's name in documents, and the store that answers for it here."""


def load_policy(settings: Settings) -> Policy:
    """The `[policy]` table of the file that the settings name, or all of it if it has no such table."""
    if settings.policy is None:
        return Policy()
    import tomllib

    try:
        table = tomllib.loads(Path(settings.policy).read_text("utf-8-sig"))
        if "policy" in table and (stray := table.keys() & Policy.__struct_fields__):
            raise ValueError(f"{min(stray)!r} is outside the [policy] table")
        return msgspec.convert(table.get("policy", table), Policy)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise BadSetting(f"the policy in {settings.policy} cannot be used: {error}") from None


def check_node(node: Node, graph: Graph, policy: Policy) -> Failure | None:
    """Why this node may not run under the policy, if it may not."""
    if node.security is None and not node.artifacts and policy.effects is None:
        return None
    security = node.security or Security()
    if problem := _unmet_identity(security, policy) or _unmet_isolation(node, security, policy):
        return Failure("HX-4201", problem, "unauthorized", structural=True)
    if problem := _denied_permission(security, policy) or _denied_data(node, graph, security, policy):
        return Failure("HX-4202", problem, "unauthorized", structural=True)
    if problem := denied_effect(node, policy):
        return Failure(EFFECT_DENIED, f"node {node.id!r} {problem}", "unauthorized", structural=True)
    return None


def check_effects(plan: Plan, policy: Policy) -> None:
    """Refuse a plan in which any step, subworkflows included, touches what the policy does not allow."""
    if policy.effects is None:
        return
    problems = [
        f"node {node.id!r} of {graph.id!r} {problem}"
        for graph in plan.graphs
        for node in graph.nodes.values()
        if (problem := denied_effect(node, policy))
    ]
    if len(problems) > _FINDINGS_SHOWN:
        problems[_FINDINGS_SHOWN:] = [f"and {len(problems) - _FINDINGS_SHOWN} more"]
    if problems:
        raise Refused(
            "\n  ".join(["the policy does not allow this workflow:", *problems]), code=EFFECT_DENIED
        )


def downgrades(node: Node, graph: Graph) -> list[str]:
    """A sentence for each artifact that the node reads and that is classified above the node."""
    own = node.security.classification if node.security else None
    return [
        f"artifact {name!r} is {level}, but node {node.id!r}, which reads it, is {own or 'not classified'}"
        for name, direction in node.artifacts
        if direction != "out" and rank(level := graph.artifacts[name].classification) > rank(own)
    ]


def _unmet_identity(security: Security, policy: Policy) -> str | None:
    if security.principal is None or security.principal in policy.principals:
        return None
    return f"principal {security.principal!r} is not among the principals of this worker's policy"


def _unmet_isolation(node: Node, security: Security, policy: Policy) -> str | None:
    level = security.isolation
    if level is None or node.impl is None:
        return None
    givers = (*_ISOLATING_STEPS.get(level, ()), *policy.isolation.get(level, ()))
    if _matches(node.impl, givers):
        return None
    offer = f"only {', '.join(givers)} can" if givers else "nor can any other"
    return f"step {node.impl!r} cannot give isolation {level!r} under this worker's policy; {offer}"


def _denied_permission(security: Security, policy: Policy) -> str | None:
    principal = policy.principals.get(security.principal or "", Principal())
    grants = [grant.partition(" ") for grant in (*policy.permissions, *principal.permissions)]
    for action, resource in security.permissions:
        if not any(fnmatchcase(action, a) and fnmatchcase(resource, r.strip()) for a, _, r in grants):
            whom = f" to principal {security.principal!r}" if security.principal else ""
            return f"permission denied: this worker's policy does not grant {action!r} on {resource!r}{whom}"
    return None


def _denied_data(node: Node, graph: Graph, security: Security, policy: Policy) -> str | None:
    levels = {f"artifact {name!r}": graph.artifacts[name].classification for name, _ in node.artifacts}
    for what, level in {f"node {node.id!r}": security.classification, **levels}.items():
        if rank(level) > rank(policy.clearance):
            return f"{what} is {level}, and this worker is cleared only for {policy.clearance} data"
    return next(iter(downgrades(node, graph)), None) if policy.downgrade == "deny" else None


def denied_effect(node: Node, policy: Policy, known: str | None = None) -> str | None:
    """What the policy has against the node's effects. `known` is one that its step has found it to have."""
    rules = policy.effects
    if rules is None or node.impl is None:
        return None
    known = known or _ADAPTER_EFFECTS.get(node.impl)
    if node.effects is None:
        if known and _matches(known, rules.deny):
            return f"uses {node.impl}, whose effect {known!r} the policy denies"
        # A transform has declared, by its type, that it touches nothing.
        allowed = rules.undeclared == "allow" or (node.type == "transform" and not known)
        return None if allowed else "does not declare its effects, which the policy requires"
    if known and not any(effect == known or effect.startswith("service:") for effect in node.effects):
        return f"uses {node.impl}, but declares neither {known!r} nor a service"
    for effect in node.effects:
        if _matches(effect, rules.deny) or not _matches(effect, rules.allow):
            return f"declares the effect {effect!r}, which the policy does not allow"
    return None


def rank(level: str | None) -> int:
    """A number that is higher for a more secret classification. None counts as public."""
    return _RANK.get(level or "public", len(_RANK))


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
