"""Moves waiting offers between the shared queues and those of local commands' crews.

A crew's keeper fetches its run's offers from wherever else they wait. Any other sweeper returns to the
shared queues what a crew cannot serve, because it has gone or lacks the step.
"""

from collections.abc import Iterator
from contextlib import suppress

from chordal.engine.dispatch.local_queues import crew_of, crew_queue, move
from chordal.engine.engine import Engine
from chordal.engine.recovery import decode_offer
from chordal.rules.limits import permits
from chordal.rules.transaction import Transaction
from chordal.witness.survivors import surviving_workers
from chordal_shared.ledger.workers import WorkerInfo
from chordal_shared.ledger.write import Rejected, RunGone
from chordal_shared.model.offers import Line, Offer, queue_for_step

_BATCH = 200
_CREW_LOOKS_EVERY = 0.1
_OTHERS_LOOK_EVERY = 0.5


class _Claimed(Rejected):
    """A slot has taken the offer, or another sweeper has moved it."""


class Rerouter:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._membership = engine, engine.membership
        self._ledger, self._keys, self._link = engine.ledger, engine.ledger.keys, engine.ledger.connection
        self._of_other_runs: set[str] = set()

    def reroute(self) -> float:
        crew = self._membership.crew
        lines = [Line.named(name) for name in self._link.call("SMEMBERS", self._keys.lines)]
        lines = [line for line in lines if crew or crew_of(line.queue)]
        workers = surviving_workers(self._ledger) if lines else []
        own = [worker for worker in workers if crew_of(worker.queues[0]) == crew]
        for line in lines:
            is_served, owner = _is_served(line.queue, workers), crew_of(line.queue)
            if owner and is_served:
                continue
            if not crew:
                self._move(line, list(self._waiting(line)))
            elif self._membership.run and owner != crew:
                self._fetch(line, is_served, can_serve=_is_served(crew_queue(line.queue, crew), own))
            if owner and not any(crew_of(worker.queues[0]) == owner for worker in workers):
                self._forget_if_empty(line)
        return _CREW_LOOKS_EVERY if crew else _OTHERS_LOOK_EVERY

    def _fetch(self, line: Line, is_served: bool, *, can_serve: bool) -> None:
        found = []
        for text, offer in self._waiting(line):
            if offer.run == self._membership.run:
                found.append((text, offer))
            else:
                self._of_other_runs.add(offer.id)
                if not is_served:
                    self._free_permits(offer)
        if can_serve:
            self._move(line, found)

    def _waiting(self, line: Line) -> Iterator[tuple[str, Offer]]:
        for key in (self._keys.sent(line), self._keys.pool(line)):
            start = 0
            while ids := self._link.call("ZRANGE", key, start, start + _BATCH - 1):
                start += _BATCH
                ids = [offer_id for offer_id in ids if offer_id not in self._of_other_runs]
                for offer_id, text in zip(ids, self._ledger.fields(self._keys.offers, ids), strict=True):
                    if not text:
                        self._link.call("ZREM", key, offer_id)  # Taken by the message that it had before.
                    elif (offer := decode_offer(text)).line == line:
                        yield text, offer

    def _move(self, line: Line, found: list[tuple[str, Offer]]) -> None:
        for first in range(0, len(found), _BATCH):
            batch, write = found[first : first + _BATCH], self._ledger.write()
            write.require_same(self._keys.offers, {offer.id: text for text, offer in batch}, _Claimed)
            offers = [offer for _, offer in batch]
            for key in (self._keys.sent(line), self._keys.pool(line)):
                write.command("ZREM", key, *(offer.id for offer in offers))
            for offer in offers:
                move(offer, self._membership.crew)
                write.offer(offer)
            write.wake(offers[0].line)
            with suppress(_Claimed):
                self._engine.send(self._ledger.apply_anyway(write), offers)

    def _free_permits(self, offer: Offer) -> None:
        """No slot will come for the offer, so the crew's run need not wait for the limits that it holds."""

        def rule(tx: Transaction) -> None:
            for operation, _ in offer.tickets:
                if tx.place(operation).node.limits and (op := tx.read(operation)) and op.permits:
                    permits.forfeit(tx, operation, op.permits[0])

        with suppress(RunGone):
            self._engine.act(offer.run, rule)

    def _forget_if_empty(self, line: Line) -> None:
        keys, link = self._keys, self._link
        waiting = ("EXISTS", keys.sent(line), keys.pool(line))
        if link.call(*waiting):
            return
        leftovers = (
            keys.messages(line),
            keys.wakes(line),
            keys.wake_up(line.queue),
            *keys.bindings(line.queue),
        )
        tidy = [("UNLINK", *leftovers), ("HDEL", keys.passed, line.name), ("SREM", keys.lines, line.name)]
        if link.batch([*tidy, waiting])[-1]:
            link.call("SADD", keys.lines, line.name)  # Its command has offered before its worker is up.


def _is_served(queue: str, workers: list[WorkerInfo]) -> bool:
    return any(queue in worker.queues for worker in workers) or any(
        queue == queue_for_step(whole, step)
        for worker in workers
        for whole in worker.queues
        if queue.startswith(whole)
        for step in worker.steps
    )
