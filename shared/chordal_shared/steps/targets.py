"""Naming what a built-in step acts on, without running it."""

from collections.abc import Mapping
from typing import Any

from chordal_shared.errors import StepError
from chordal_shared.model.plan import Graph, Node
from chordal_shared.steps.builtin import BUILTIN_PREFIX
from chordal_shared.steps.context import Context
from chordal_shared.steps.registry import Registry
from chordal_shared.steps.resources import ResolvedResource


def target_of(node: Node, graph: Graph, inputs: Mapping[str, Any], key: str) -> str | None:
    """What a node acts on, such as `POST https://bank.example/payments`. None if its step cannot say."""
    impl = node.impl or ""
    step = Registry(allow=["*"]).get(impl) if impl.startswith(BUILTIN_PREFIX) else None
    if step is None or step.target_function is None:
        return None
    resources = {role: ResolvedResource(id=id, uri=graph.resources[id].uri) for role, id in node.resources}
    context = Context(node=node.id, config=node.config, resources=resources, idempotency_key=key)
    try:
        return step.target_function(context, inputs)
    except StepError:
        return None
