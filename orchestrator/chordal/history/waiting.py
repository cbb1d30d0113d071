"""What a live run is waiting for, in words."""

import re
import time
from collections import defaultdict
from itertools import islice

import msgspec

from chordal.engine.dispatch.local_queues import serving
from chordal.engine.dispatch.offers import request_for
from chordal.engine.engine import Engine
from chordal.history import worklists
from chordal.history.commands import command, output_options
from chordal.history.competition import behind_whom, for_request
from chordal.history.held_steps import held_steps
from chordal.history.limits import spending_of, why_no_permit
from chordal.history.live import LiveView
from chordal.history.status import Progress
from chordal.rules.approvals import TIME_FORMAT, listed
from chordal.rules.attempts.claims import node_to_run
from chordal.rules.effects.reconciliation import is_unsettled
from chordal.rules.limits.budgets import exhaustion
from chordal_shared.ledger import timers
from chordal_shared.ledger.workers import live_workers
from chordal_shared.model.deferred import DeferredTask, EndTimedWait, RetryOperation
from chordal_shared.model.fields import OUT_OF_BUDGET, is_operation
from chordal_shared.model.lifecycle import READY, RETRYING
from chordal_shared.model.plan import Node
from chordal_shared.model.records import Operation
from chordal_shared.model.requests import NO_REQUEST

_MOST_SCANNED = 20_000
_MOST_EXAMINED = 1000
_MOST_LISTED = 20
_MAY_BE_IDLE = re.compile('"(waiting|READY|RETRYING|since)"')


def waiting_for(engine: Engine, run_id: str, progress: Progress, *, paused: bool) -> list[str]:
    """Returns a phrase for each cause. Of a large run only a sample is read, so that the time is bounded."""
    causes = _Causes(engine, run_id)
    reasons = [_to_go_on(engine, run_id)] if paused else []
    for question in islice(worklists.questions(engine, run_id, with_inputs=False), _MOST_LISTED):
        who = f"one of {listed(question.approvers)}" if question.approvers else "a person"
        when = f" by {question.deadline:{TIME_FORMAT}}" if question.deadline else ""
        reasons.append(f"{who} to decide {question.operation!r}{when}: {question.command}")
    reasons += causes.of_operations()
    if progress.running or progress.ready:
        reasons += causes.of_losses()
    if progress.ready and not paused:
        reasons += causes.of_competition()
    if progress.waiting and not reasons:
        reasons.append(f"timers, events or limits, in {progress.waiting:,} operations")
    return reasons


def _to_go_on(engine: Engine, run_id: str) -> str:
    view = LiveView(engine, run_id)
    if view.fields([OUT_OF_BUDGET])[0] and (why := exhaustion(*spending_of(view))):
        return f"a larger budget, as {why}: {command('budget', run_id, options='[UNIT=]AMOUNT')}"
    return f"someone to resume it: {command('resume', run_id)}"


class _Causes:
    def __init__(self, engine: Engine, run_id: str) -> None:
        self._ledger, self._view = engine.ledger, LiveView(engine, run_id)
        self._program = self._view.program
        self._served: dict[str, set[str]] = defaultdict(set)
        self._traits, self._workers = (
            engine.traits,
            serving(engine.ledger, live_workers(engine.ledger), run_id),
        )
        for worker in self._workers:
            for queue in worker.queues:
                self._served[queue].update(worker.steps)

    def of_operations(self) -> list[str]:
        """One line for each node, however many iterations it has."""
        by_node: dict[tuple[str, str, str | None], str] = {}
        fields = islice(self._view.all_fields(), _MOST_SCANNED)
        idle = ((name, text) for name, text in fields if is_operation(name) and _MAY_BE_IDLE.search(text))
        for operation, text in islice(idle, _MOST_EXAMINED):
            op = msgspec.json.decode(text, type=Operation)
            node = node_to_run(self._program.locate(operation), op)
            kind = node.id, op.state, op.waiting
            if kind not in by_node and (cause := self._cause(operation, node, op)):
                by_node[kind] = cause
        return sorted(set(by_node.values()))[:_MOST_LISTED]

    def of_losses(self) -> list[str]:
        if any(one.offer.run == self._view.id for one in held_steps(self._ledger, only_lost=True)):
            return ["a worker or a reconciler, to recover the steps whose worker was lost"]
        return []

    def of_competition(self) -> list[str]:
        head = self._view.head
        return list(behind_whom(self._ledger, head.group or head.workflow, self._view.id, [*self._served]))

    def _cause(self, operation: str, node: Node, op: Operation) -> str | None:
        probed = is_unsettled(op) and op.effect is not None and op.effect.next is not None
        if node.impl and (probed or op.state == READY) and op.waiting in (None, "step"):
            if node.queue not in self._served:
                return f"a worker on queue {node.queue!r}, which has none"
            if node.impl not in self._served[node.queue]:
                return f"a worker on queue {node.queue!r} that has step {node.impl!r}"
            if op.waiting == "step":
                return f"a worker that can import step {node.impl!r}; the workers' logs say why they cannot"
            request = request_for(self._traits.of(node), self._program.locate(operation), op)
            if request != NO_REQUEST:
                able = [one for one in self._workers if node.queue in one.queues and node.impl in one.steps]
                return for_request(node.impl, node.queue, request, able)
        if probed:
            return f"the unknown effect of {operation!r} to be reconciled"
        if op.state == RETRYING:
            return f"a timer, to retry {operation!r}{self._due(RetryOperation(operation, op.fence))}"
        if op.waiting == "timer":
            return f"the timer of {operation!r}{self._due(EndTimedWait(operation, op.fence))}"
        if op.waiting == "event" and node.wait and node.wait.event:
            signal = command("signal", self._view.id, node.wait.event, options=output_options(node.outputs))
            return f"event {node.wait.event!r}: {signal}"
        if op.waiting == "condition" and node.wait and node.wait.until:
            return f"the condition of {operation!r}: {node.wait.until.source}"
        if op.waiting == "limit":
            return why_no_permit(self._ledger, node, op)
        return None

    def _due(self, timer: DeferredTask) -> str:
        (due,) = timers.due_at(self._ledger, [timer.text(self._view.id)])
        return time.strftime(", due at %Y-%m-%d %H:%M:%S UTC", time.gmtime(due)) if due else ""
