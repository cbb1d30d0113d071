"""Moves waiting offers between the shared queues and those of commands' local workers.

The keeper of a local worker fetches its run's offers from wherever else they wait. Any other sweeper returns
to the shared queues what a command's workers cannot serve, because they have gone or lack the step. Every
sweeper also takes back the offers that wait for a version of a step which no worker has any longer.
"""

from contextlib import suppress

from chordal.engine.dispatch.local_queues import command_of, command_queue, move
from chordal.engine.engine import Engine
from chordal.rules.limits import permits
from chordal.rules.transaction import Transaction
from chordal.witness.survivors import surviving_workers
from chordal_shared.ledger import offers, queues
from chordal_shared.ledger.workers import WorkerInfo
from chordal_shared.ledger.write import RunGone
from chordal_shared.model.offers import Offer, QueueLane, without_version

_BATCH = 200
_LOCAL_WORKERS_LOOK_EVERY = 0.1
_OTHERS_LOOK_EVERY = 0.5


class Rerouter:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._ledger, self._routing = engine, engine.ledger, engine.local_routing
        self._of_other_runs: set[str] = set()

    def reroute(self) -> float:
        """Makes one pass, and returns the seconds until the next."""
        command = self._routing.command
        lanes = [
            lane
            for lane in queues.lanes(self._ledger)
            if command or command_of(lane.queue) or without_version(lane.queue) != lane.queue
        ]
        workers = surviving_workers(self._ledger) if lanes else []
        own = [worker for worker in workers if command_of(worker.queues[0]) == command]
        for queue_lane in lanes:
            is_served, owner = _is_served(queue_lane.queue, workers), command_of(queue_lane.queue)
            if not is_served and without_version(queue_lane.queue) != queue_lane.queue:
                self._give_to_any_version(queue_lane)
                continue
            if is_served and (owner or not command):
                continue
            if not command:
                self._move(list(offers.waiting(self._ledger, queue_lane, self._of_other_runs)), None)
            elif self._routing.run and owner != command:
                can_serve = _is_served(command_queue(queue_lane.queue, command), own)
                self._fetch(queue_lane, is_served, can_serve=can_serve)
            if owner and not any(command_of(worker.queues[0]) == owner for worker in workers):
                queues.forget_if_empty(self._ledger, queue_lane)
        return _LOCAL_WORKERS_LOOK_EVERY if command else _OTHERS_LOOK_EVERY

    def _fetch(self, queue_lane: QueueLane, is_served: bool, *, can_serve: bool) -> None:
        found = []
        for text, offer in offers.waiting(self._ledger, queue_lane, self._of_other_runs):
            if offer.run == self._routing.run:
                found.append((text, offer))
            else:
                self._of_other_runs.add(offer.id)
                if not is_served:
                    self._free_permits(offer)
        if can_serve:
            self._move(found, self._routing.command)

    def _give_to_any_version(self, queue_lane: QueueLane) -> None:
        """Takes back the steps that were passed on to a version whose workers have all gone."""
        found = list(offers.waiting(self._ledger, queue_lane, ()))
        for _, offer in found:
            offer.queue_lane = queue_lane._replace(queue=without_version(queue_lane.queue))
            offer.is_sorted = True  # Sorting would send it back.
        self._move(found, command_of(queue_lane.queue))
        queues.forget_if_empty(self._ledger, queue_lane)

    def _move(self, found: list[tuple[str, Offer]], command: str | None) -> None:
        for first in range(0, len(found), _BATCH):
            batch, write = found[first : first + _BATCH], self._ledger.write()
            offers.remove(write, batch)
            moved = [offer for _, offer in batch]
            for offer in moved:
                move(offer, command)
            offers.add_all(write, moved)
            with suppress(offers.OfferGone):
                self._engine.send(self._ledger.apply_anyway(write), moved)

    def _free_permits(self, offer: Offer) -> None:
        """Frees the limits held by an offer that no slot will come for, so that our run need not wait."""

        def rule(tx: Transaction) -> None:
            for operation, _ in offer.tickets:
                if tx.locate(operation).node.limits and (op := tx.read(operation)) and op.permits:
                    permits.forfeit(tx, operation, op.permits[0])

        with suppress(RunGone):
            self._engine.apply_rule(offer.run, rule)


def _is_served(queue: str, workers: list[WorkerInfo]) -> bool:
    return any(worker.serves(queue) for worker in workers)
