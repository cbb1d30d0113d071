"""What a worker's main loop does besides taking messages: it shows that it does, and joins step queues."""

import logging
import threading
import time
from contextlib import suppress
from typing import Any

from celery import Celery, bootsteps

from chordal.engine.dispatch import celery_internals, kombu_internals
from chordal.maintenance.heartbeat import Heartbeat
from chordal_shared.errors import Unavailable
from chordal_shared.ledger import queues
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.workers import WorkerInfo
from chordal_workers.executor.slot_table import SlotTable

log = logging.getLogger("chordal.worker")

_LOOK_EVERY = 0.5
_STRAY_LOOKS = 4
_LONGEST_POLL = 3.0
"""The broker answers each poll within a second, with a message or without."""


class ConsumerMonitor:
    """Beats the worker's heartbeat while Celery's consumer works, and has it join step queues."""

    def __init__(self, ledger: Ledger, worker: WorkerInfo, table: SlotTable) -> None:
        self._ledger, self._table = ledger, table
        self._heartbeat = Heartbeat(ledger.settings, "worker")
        self._could_serve = worker.step_queues
        self._wanted: frozenset[str] = frozenset()
        self._strays: dict[Any, int] = {}

    def attach(self, app: Celery) -> None:
        look = self._look

        class Bootstep(bootsteps.StartStopStep):  # type: ignore[misc]
            """Runs the check. Celery stops it when the connection is lost, and starts it with the next."""

            requires = (celery_internals.TASK_CONSUMER,)
            timer: Any = None

            def start(self, consumer: Any) -> None:
                kombu_internals.never_restore(celery_internals.task_channel(consumer))
                self.timer = consumer.timer.call_repeatedly(_LOOK_EVERY, look, (consumer,))

            def stop(self, consumer: Any) -> None:
                if self.timer:
                    self.timer.cancel()

        app.steps["consumer"].add(Bootstep)
        threading.Thread(target=self._watch_step_queues, name="step-queues", daemon=True).start()

    def _look(self, consumer: Any) -> None:
        if (channel := celery_internals.task_channel(consumer)) is None:
            return
        for queue in self._wanted:
            if celery_internals.consume_from(consumer, queue):
                log.info("also serving %s, which holds steps that another worker lacks", queue)
        working = self._table.busy_pids()
        self._forget_tasks_of_no_slot(working)
        if self._is_consuming(channel, working):
            self._heartbeat.beat()

    def _forget_tasks_of_no_slot(self, working: set[int]) -> None:
        """Stops Celery counting the tasks of dead slots, as it fetches only while it counts too few."""
        strays = [task for task, pid in celery_internals.counted_tasks().items() if pid not in working]
        self._strays = {task: self._strays.get(task, 0) + 1 for task in strays}
        for task, looks in self._strays.items():
            if looks > _STRAY_LOOKS:
                celery_internals.forget_task(task)

    def _is_consuming(self, channel: Any, working: set[int]) -> bool:
        if kombu_internals.seconds_since_poll(channel) < _LONGEST_POLL:
            return True
        return not kombu_internals.has_room(channel) and bool(working)

    def _watch_step_queues(self) -> None:
        """Finds the step queues to join: only those with work, since each queue makes every poll longer."""
        while True:
            with suppress(Unavailable):
                others = self._could_serve - self._wanted
                self._wanted |= {
                    queue_lane.queue
                    for queue_lane in queues.lanes(self._ledger)
                    if queue_lane.queue in others and queues.has_offers(self._ledger, queue_lane)
                }
            time.sleep(_LOOK_EVERY)
