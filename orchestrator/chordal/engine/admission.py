"""Refuses a run that the fleet could not carry out, before anything is written."""

import time
from collections.abc import Collection

from chordal.engine.documents import Prepared
from chordal_shared.errors import Refused, Unavailable
from chordal_shared.ledger.durability import memory_use, read_info
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.workers import WorkerInfo, live_workers
from chordal_shared.model.plan import Node
from chordal_shared.policy import check_effects, load_policy
from chordal_shared.steps.registry import check_builtin, is_builtin
from chordal_shared.steps.retries import check_retry
from chordal_shared.suggestions import did_you_mean

_HOLDS_FOR = 1.0
_BYTES_FOR_A_NODE = 600
FULL = 0.8


class NoRoom(Unavailable):
    """Redis is too full for new runs, until some have been sealed."""

    code = "CH-1005"


def size_of(prepared: Prepared, inputs: dict[str, bytes]) -> int:
    return _BYTES_FOR_A_NODE * len(prepared.plan.graphs[0].nodes) + sum(map(len, inputs.values()))


class Admission:
    """Checks Redis's memory, and the workers' policies, keys and steps. An answer holds for a second."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._room_until = 0.0
        self._room_bytes = 0.0
        self._expected: Collection[str] = ()

    def check(self, prepared: Prepared, size: int) -> None:
        """Raises unless the run may start. `size` is about how many bytes it adds to Redis at once."""
        now = time.monotonic()
        self._room_bytes -= size
        if now > self._room_until or self._room_bytes < 0:
            self._room_bytes, self._room_until = self._room(size), now + _HOLDS_FOR
        if now > prepared.admitted_until:
            self._check_plan(prepared, live_workers(self._ledger))
            prepared.admitted_until = now + _HOLDS_FOR

    def _room(self, size: int) -> float:
        used, most = memory_use(read_info(self._ledger.connection, "memory"))
        if most and used + size > FULL * most:
            raise NoRoom(
                f"Redis is using {used >> 20} of its {most >> 20} MB. New runs are refused above "
                f"{FULL:.0%}, so that those under way can finish; try again later, or raise maxmemory"
            )
        return (FULL * most - used - size) / 4 if most else float("inf")

    def _check_plan(self, prepared: Prepared, workers: list[WorkerInfo]) -> None:
        settings = self._ledger.settings
        policies = [worker.policy for worker in workers]
        for policy in [load_policy(settings), *(p for i, p in enumerate(policies) if p not in policies[:i])]:
            check_effects(prepared.plan, policy)
        required = settings.require_signatures or any(worker.requires_signatures for worker in workers)
        if required or any(b"signature" in document for document in prepared.documents):
            from chordal.language.document.signing import check_signature, read_trusted_keys

            trusted = read_trusted_keys(settings.trusted_keys)
            trusted.update(key for worker in workers for key in worker.trusted_keys.items())
            for document in prepared.documents:
                check_signature(document, trusted, required)
        self.check_served(prepared.working_nodes, workers)

    def expect(self, steps: Collection[str]) -> None:
        """A worker with these steps is about to start, on every queue."""
        self._expected = steps

    def check_served(self, nodes: list[Node], workers: list[WorkerInfo], *, strict: bool = False) -> None:
        """Refuses a step that its queue's workers lack. A queue with none passes unless `strict`."""
        for queue in {node.queue for node in nodes}:
            serving = [worker for worker in workers if queue in worker.queues]
            served = {*self._expected, *(step for worker in serving for step in worker.steps)}
            check_steps(
                [node for node in nodes if node.queue == queue],
                served if serving or strict else None,
                {step for worker in serving for step in worker.non_idempotent},
                f"no worker on queue {queue!r} has that step",
            )


def check_steps(
    nodes: list[Node], served: Collection[str] | None, non_idempotent: Collection[str], lack: str
) -> None:
    """Refuses a node whose step cannot run. `served` is None if nobody knows the steps yet."""
    for node in nodes:
        if node.impl is None:
            raise Refused(
                f"node {node.id!r} is a {node.type} with no impl, so there is nothing to run", code="CH-4101"
            )
        if served is not None and node.impl not in served:
            hint = did_you_mean(node.impl, served)
            if is_builtin(node.impl):
                hint = " (a fleet's worker serves a built-in step only if CHORDAL_ALLOW names it)"
            raise Refused(f"node {node.id!r} has impl={node.impl!r}, and {lack}{hint}", code="CH-4101")
        check_builtin(node)
        check_retry(node, step_is_idempotent=node.impl not in non_idempotent)
