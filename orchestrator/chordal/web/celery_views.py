"""Flower's views of the broker, answered from the ledger."""

from typing import Any

from tornado.ioloop import IOLoop

from chordal.history.backlog import backlogs
from chordal.web.flower_internals import FlowerHandler


class _Queues(FlowerHandler):
    """Lists every queue that the ledger knows. Flower would list only those of inspected workers."""

    async def queues(self) -> list[dict[str, Any]]:
        found = await IOLoop.current().run_in_executor(None, backlogs, self.application.client.engine.ledger)
        return [
            {
                "name": name,
                "messages": queue.messages,
                "messages_ready": queue.offers,
                "messages_unacknowledged": queue.busy,
                "consumers": queue.workers,
            }
            for name, queue in found.items()
        ]


class BrokerPage(_Queues):
    async def get(self) -> None:
        address = self.application.client.engine.ledger.connection.address
        self.render("broker.html", broker_url=address, queues=await self.queues())


class QueueLengths(_Queues):
    async def get(self) -> None:
        self.write({"active_queues": await self.queues()})
