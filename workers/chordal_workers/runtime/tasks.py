"""The three Celery tasks. Steps are looked up inside them, so old and new workers can share a queue."""

import logging
import math
import os
import secrets
import socket
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from celery import Celery
from celery.exceptions import Ignore

from chordal.engine.assignment import Join, TaskMessage
from chordal.engine.dispatch.app import RUN_JOIN, RUN_OFFER, RUN_POOL, make_app
from chordal.engine.dispatch.celery_internals import default_to_users_app, no_current_task, retire_when
from chordal.engine.dispatch.publisher import CeleryPublisher
from chordal.engine.dispatch.task_summary import LONGEST_RESULT, TaskSummary
from chordal.engine.engine import Engine
from chordal.witness.processes import Location
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.workers import WorkerInfo
from chordal_shared.model.deferred import task_from
from chordal_shared.model.offers import QueueLane
from chordal_shared.steps.registry import Registry
from chordal_workers.attempt.capture import CAPTURE
from chordal_workers.executor.slot import Slot
from chordal_workers.executor.slot_table import SlotEntry, SlotTable

log = logging.getLogger("chordal.worker")


class ParentWorker(NamedTuple):
    """What a slot knows of its worker."""

    pid: int
    info: WorkerInfo
    table: SlotTable
    witness_folder: Path
    location: Location
    keeper_link: socket.socket
    """Where a slot sends the keeper what it needs to read the slot's output."""


def make_worker_app(ledger: Ledger, registry: Registry, parent: ParentWorker) -> Celery:
    """Chordal's app with its tasks. Call it once the steps have been imported."""
    default_to_users_app()
    ledger.connection.confirms_reads = False  # A step starts only on the reply to a write.
    app = make_app(ledger.settings)

    @cache
    def slot() -> Slot:
        ledger.connection.patience = math.inf
        name = f"{parent.info.name}:{os.getpid()}-{secrets.token_hex(2)}"
        entry = SlotEntry(name, parent.table, parent.witness_folder, parent.location)
        CAPTURE.serve_slot(name, parent.keeper_link, ledger.settings.async_slots)
        engine = Engine(ledger, CeleryPublisher(ledger.settings, app), name)
        made = Slot(engine, registry, parent.info.queues, entry, parent.info.resources)
        retire_when(partial(_is_retiring, made, name))
        return made

    def serve(message: TaskMessage) -> TaskSummary | None:
        summary = slot().serve(message)
        if slot().runner.wear.reason():
            slot().finish()  # Within the task, so that Celery gives this process no other meanwhile.
        return summary

    def run_offer(task: Any, queue: str, lane: int) -> str:
        summary = serve(TaskMessage(task.request.id, QueueLane(queue, lane)))
        if summary is None and task.request.chord:
            raise Ignore  # Returning would count this copy as the member's part in the chord.
        return str(summary or TaskSummary())

    def run_pool(task: Any, queue: str, lane: int) -> str:
        return str(serve(TaskMessage(task.request.id, QueueLane(queue, lane), pooled=True)))

    def run_join(task: Any, run_id: str, task_name: str, join: str, queue: str, lane: int) -> str:
        if not isinstance(body := task_from(task_name, (join,)), Join):
            raise ValueError(f"a chord's body cannot do {task_name!r}")
        return str(serve(TaskMessage(task.request.id, QueueLane(queue, lane), run=run_id, join=body)))

    tasks: dict[str, Callable[..., str]] = {RUN_OFFER: run_offer, RUN_POOL: run_pool, RUN_JOIN: run_join}
    for name, function in tasks.items():
        options = {"typing": False, "trail": False, "shared": False, "resultrepr_maxsize": LONGEST_RESULT}
        app.task(name=name, bind=True, **options)(no_current_task()(function))
    return app


def _is_retiring(slot: Slot, name: str) -> bool:
    if (reason := slot.runner.wear.reason()) is None or not slot.is_idle:
        return False
    log.info("slot %s is being replaced: %s", name, reason)
    return True
