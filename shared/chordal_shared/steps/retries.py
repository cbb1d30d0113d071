"""HX-3301: what is not idempotent may not have a `<retry>`. It may have a safe retry, from our extension.

Validation knows only the document. Planning and admission may also know the step's code, and the claim
always does. Each asks here with what it knows.
"""

from typing import Protocol

from chordal_shared.errors import Failure, Refused
from chordal_shared.model.plan import Node, Retry
from chordal_shared.steps.builtin import BUILTIN_PREFIX

LASTING_ERRORS = ("invalid_input", "unauthorized", "not_found")
"""The error classes that another attempt would only meet again."""
_ADVICE = "; a safe retry (<c:retry>, or safe_retry= in Python) repeats only an attempt that did nothing"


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
    if not node.retry or (isinstance(node.retry, Retry) and node.retry.safe):
        return None
    if not node.idempotent:
        problem = 'has idempotent="false", so it cannot have <retry>'
    elif non_idempotent_step and node.type != "human":  # A human node's step only notifies.
        problem = f"has <retry>, but step {non_idempotent_step!r} is not idempotent"
        problem += " with this config" * non_idempotent_step.startswith(BUILTIN_PREFIX)
    else:
        return None
    advice = "" if node.type in ("loop", "subworkflow", "human") else _ADVICE
    return Failure("HX-3301", f"node '{node.id}' {problem}{advice}", structural=True)


def check_retry(node: Node, *, step_is_idempotent: bool) -> None:
    """Raises `Refused` if the node has a `<retry>` that its own step forbids."""
    if failure := forbidden_retry(node, None if step_is_idempotent else node.impl):
        raise Refused(failure.message, code=failure.code)
