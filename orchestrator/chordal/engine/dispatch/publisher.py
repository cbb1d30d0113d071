"""Publishes offers as Celery messages. A message carries ids and nothing else."""

import logging
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from chordal_shared.model.offers import Chord, Offer, QueueLane
from chordal_shared.settings import Settings

log = logging.getLogger("chordal.dispatch")

_BATCH = 32


class CeleryPublisher:
    """Sends offers and wake-up messages. Celery is imported when the first one is sent."""

    def __init__(self, settings: Settings, app: Any = None) -> None:
        self._settings = settings
        if app is not None:
            self.app = app

    @cached_property
    def app(self) -> Any:
        from chordal.engine.dispatch.app import make_app

        return make_app(self._settings)

    def send(
        self, offers: Sequence[Offer], wakes: Sequence[tuple[QueueLane, str]], about: Offer | None
    ) -> None:
        if not offers and not wakes:
            return
        try:
            self._publish(offers, wakes, about)
        except Exception as error:
            log.warning("offers may not have been sent, so a sweeper will send them again: %s", error)

    def close(self) -> None:
        if "app" in vars(self):
            self.app.close()

    def _publish(
        self, offers: Sequence[Offer], wakes: Sequence[tuple[QueueLane, str]], about: Offer | None
    ) -> None:
        from chordal.engine.dispatch.app import RUN_OFFER, RUN_POOL
        from chordal.engine.dispatch.celery_internals import set_chord_size

        chords = {offer.chord.id: (offer.chord, offer.run) for offer in offers if offer.chord}
        for chord, _ in chords.values():
            set_chord_size(self.app, chord.id, chord.size)
        bodies = {chord.id: self._body(chord, run) for chord, run in chords.values()}
        with self.app.producer_or_acquire() as producer, producer.batch(_BATCH):
            send = partial(self.app.send_task, producer=producer, add_to_parent=False)
            for offer in offers:
                options = _options(offer.id, offer.queue_lane, offer.label, offer.run, offer.tickets[0][0])
                if chord_id := offer.chord and offer.chord.id:
                    options.update(group_id=chord_id, group_index=offer.index, chord=bodies[chord_id])
                send(RUN_OFFER, offer.queue_lane, **options)
            for queue_lane, message_id in wakes:
                named = (about.label, about.run, about.tickets[0][0]) if about else (RUN_POOL, "", "")
                send(RUN_POOL, queue_lane, **_options(message_id, queue_lane, *named))

    def _body(self, chord: Chord, run_id: str) -> Any:
        from chordal.engine.dispatch.app import RUN_JOIN

        options = _options(chord.id + "-join", chord.queue_lane, chord.label, run_id, chord.join)
        arguments = (run_id, chord.task_name, chord.join, *chord.queue_lane)
        return self.app.signature(RUN_JOIN, arguments, immutable=True, options=options)


def _options(task_id: str, queue_lane: QueueLane, label: str, run_id: str, operation: str) -> dict[str, Any]:
    return {
        "task_id": task_id,
        "queue": queue_lane.queue,
        "priority": queue_lane.lane,
        "shadow": label,
        "argsrepr": repr((run_id, operation)),
        "kwargsrepr": "{}",
        "ignore_result": True,
    }
