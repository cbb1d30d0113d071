"""Naming what a built-in step acts on, without running it."""

from collections.abc import Mapping
from typing import Any

from chordal_shared.errors import StepError
from chordal_shared.model.plan import Graph, Node
from chordal_shared.steps.context import Context
from chordal_shared.steps.registry import BUILTIN_PREFIX, Registry
from chordal_shared.steps.resources import Resource


def target_of(node: Node, graph: Graph, inputs: Mapping[str, Any], key: str) -> str | None:
    """Such as `POST https://bank.example/payments`. None if the step names none, or would refuse to run."""
    impl = node.impl or ""
    step = Registry(allow=["*"]).get(impl) if impl.startswith(BUILTIN_PREFIX) else None
    if step is None or step.target_function is None:
        return None
    resources = {role: Resource(id=name, uri=graph.resources[name].uri) for role, name in node.resources}
    context = Context(node=node.id, config=node.config, resources=resources, idempotency_key=key)
    try:
        return step.target_function(context, inputs)
    except StepError:
        return None
