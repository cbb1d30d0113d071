"""Tells the rules what this worker's steps promise."""

import logging

from chordal.rules.attempts.claims import StepTerms
from chordal_shared import identities
from chordal_shared.errors import ChordalError, Fault, StepError
from chordal_shared.model.attempt import Invocation
from chordal_shared.model.plan import Node
from chordal_shared.steps.builtin import BUILTIN_PREFIX
from chordal_shared.steps.definition import BadStep
from chordal_shared.steps.registry import Registry
from chordal_shared.steps.targets import target_of

log = logging.getLogger("chordal.worker")


class StepCatalog:
    """The `Catalog` of a registry's steps."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._reported: set[str | None] = set()

    def terms(self, node: Node) -> StepTerms | None:
        try:
            step = self._registry.get(node.impl or "")
        except BadStep as error:
            if node.impl not in self._reported:
                self._reported.add(node.impl)
                log.error("%s", error.message)
            return None  # Another worker may have what it takes to import it.
        if step is None:
            return None
        try:
            return StepTerms(step.contract_for(node.config).under(node), step.code_digest)
        except (StepError, ChordalError) as error:
            raise Fault(error.code, error.message) from None
        except Exception as error:
            raise Fault("CH-4114", f"the config does not suit step {step.name!r}: {error}") from None

    def target(self, invocation: Invocation) -> str | None:
        node = invocation.node
        if (node.impl or "").startswith(BUILTIN_PREFIX):
            return target_of(
                node, invocation.graph, invocation.inputs, identities.idempotency_key(invocation.key_seed)
            )
        return node.resources[0][1] if node.resources else None
