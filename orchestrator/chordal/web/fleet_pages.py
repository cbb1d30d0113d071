"""Flower's Broker and Workers tabs, counted in steps from the ledger. Flower would count Celery's messages.

A page has one part that changes, which `static/fleet/refresh.js` asks for again with `?part=1`.
"""

from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from tornado.ioloop import IOLoop
from tornado.web import HTTPError

from chordal.history.activity import WorkerActivity, queue_activity, worker_activity
from chordal.history.backlog import backlogs
from chordal.web.flower_internals import FlowerHandler, FlowersWorkers
from chordal_shared.errors import Unavailable
from chordal_shared.ledger.ledger import Ledger

T = TypeVar("T")


class _FleetPage(FlowerHandler):
    async def read(self, reader: Callable[[Ledger], T]) -> T:
        try:
            return await IOLoop.current().run_in_executor(None, reader, self.application.client.engine.ledger)
        except Unavailable as error:
            raise HTTPError(503, "%s", error.message) from None

    @property
    def wants_part(self) -> bool:
        return bool(self.get_argument("part", ""))

    def show(self, tab: str, **found: Any) -> None:
        part = f"chordal-{tab}.html"
        self.render(part if self.wants_part else "chordal-fleet.html", tab=tab, **found)

    def set_default_headers(self) -> None:
        self.set_header("Cache-Control", "no-store")

    def get_template_namespace(self) -> dict[str, Any]:
        helpers = {"run_link": self._run_link, "is_silent": self.application.is_silent}
        return {**super().get_template_namespace(), **helpers, "number": "{:,}".format, "span": _span}

    def _run_link(self, run_id: str, operation: str | None = None) -> str:
        query = {"operation": operation} if operation else {}
        if run_id in (".", ".."):  # A browser would tidy those away.
            run_id, query = "-", {**query, "id": run_id}
        path = f"{self.application.access.prefix}/runs/{quote(run_id, safe='')}"
        return f"{path}?{urlencode(query)}" if query else path

    async def workers(self) -> list[WorkerActivity]:
        """A worker that has gone silent is listed for as long as the ledger leaves it any steps."""
        found = await self.read(worker_activity)
        return [each for each in found if each.running or not self.application.is_silent(each.worker)]


class BrokerPage(_FleetPage):
    async def get(self) -> None:
        address = self.application.client.engine.ledger.connection.address
        queues, workers = await self.read(queue_activity), await self.workers()
        self.show("broker", address=address, queues=queues, workers=workers)


class QueueLengths(_FleetPage):
    """Lists every queue that the ledger knows. Flower would list only those of inspected workers."""

    async def get(self) -> None:
        queues = [
            {
                "name": name,
                "messages": queue.waiting,
                "messages_ready": queue.waiting,
                "messages_unacknowledged": queue.running,
                "consumers": queue.workers,
            }
            for name, queue in (await self.read(backlogs)).items()
        ]
        self.write({"active_queues": queues})


class WorkersPage(_FleetPage, FlowersWorkers):
    async def get(self) -> None:
        if self.get_argument("json", ""):
            await self.give_task_counts()
        else:
            self.show("workers", workers=await self.workers())


class WorkerPage(_FleetPage):
    """Flower's page of one worker, with its steps at the top. Of one that does not answer, only those."""

    async def get(self, name: str) -> None:
        activity = next((each for each in await self.workers() if each.worker == name), None)
        may_answer = activity and not (self.wants_part or self.application.is_silent(name))
        if may_answer and (inspected := await self.application.inspect(name)):
            self.render("worker.html", tab="worker", activity=activity, worker=inspected, read_only=True)
        else:
            self.set_status(200 if activity or self.wants_part else 404)
            self.show("worker", name=name, activity=activity)


def _span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 1 else "under 1 s"
