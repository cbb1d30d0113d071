"""Describes the queues and the workers."""

from typing import TypedDict

from chordal.history.activity import QueueActivity, WorkerActivity, queue_activity, worker_activity
from chordal.web.endpoints import ApiRequest, endpoint
from chordal.web.roles import Role


class Queues(TypedDict):
    queues: list[QueueActivity]


class Workers(TypedDict):
    workers: list[WorkerActivity]


@endpoint("GET", "/queues", Role.VIEWER)
def queues(request: ApiRequest) -> Queues:
    """Says how many steps wait and run in each queue, and for whom."""
    return {"queues": queue_activity(request.client.engine.ledger)}


@endpoint("GET", "/workers", Role.VIEWER)
def workers(request: ApiRequest) -> Workers:
    """Says what each live worker is doing, and has done."""
    return {"workers": worker_activity(request.client.engine.ledger)}
