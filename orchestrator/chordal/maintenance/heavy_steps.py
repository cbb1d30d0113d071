"""Brings a slot to the heavy steps that its worker has room for.

A message can land on any worker, and one that has no room for a heavy offer leaves it in the ledger and sends
no other. So each worker's keeper asks for messages when its own worker has room.
"""

from chordal.engine.engine import Engine
from chordal_shared.ledger import offers, queues
from chordal_shared.ledger.workers import WorkerInfo, live_workers

LOOK_EVERY = 0.25
_MOST_MESSAGES = 32


def wake_for_heavy_steps(engine: Engine, worker: WorkerInfo) -> None:
    """Sends a message for each worker of the queue, since the broker hands them out in turn."""
    ledger, resources = engine.ledger, worker.resources
    for queue_lane, share in queues.in_use(ledger).items():
        if resources and any(map(resources.covers, share.requests)) and worker.serves(queue_lane.queue):
            count = min(sum(other.serves(queue_lane.queue) for other in live_workers(ledger)), _MOST_MESSAGES)
            offers.wake_for_heavy(write := ledger.write(), queue_lane, worker.name, resources, max(count, 1))
            engine.send(ledger.apply_anyway(write))
