"""HX-3301: what is not idempotent may not have a `<retry>`.

Validation knows only the document. Planning and admission may also know the step's code, and the claim
always does. Each asks here with what it knows.
"""

from typing import Protocol

from chordal_shared.errors import Failure, Refused
from chordal_shared.model.plan import Node
from chordal_shared.steps.builtin import BUILTIN_PREFIX


class AnyNode(Protocol):
    """A node of a plan or of a parsed document."""

    @property
    def id(self) -> str: ...
    @property
    def type(self) -> str: ...
    @property
    def idempotent(self) -> bool: ...
    @property
    def retry(self) -> object: ...


def forbidden_retry(node: AnyNode, non_idempotent_step: str | None = None) -> Failure | None:
    """The failure, if the node has a `<retry>` and it or a step that it runs is not idempotent."""
    if not node.retry:
        return None
    if not node.idempotent:
        problem = 'has idempotent="false", so it cannot have <retry>'
    elif non_idempotent_step and node.type != "human":  # A human node's step only notifies.
        problem = f"has <retry>, but step {non_idempotent_step!r} is not idempotent"
        problem += " with this config" * non_idempotent_step.startswith(BUILTIN_PREFIX)
    else:
        return None
    return Failure("HX-3301", f"node '{node.id}' {problem}", structural=True)


def check_retry(node: Node, *, step_is_idempotent: bool) -> None:
    """Raises `Refused` if the node has a `<retry>` that its own step forbids."""
    if failure := forbidden_retry(node, None if step_is_idempotent else node.impl):
        raise Refused(failure.message, code=failure.code)
