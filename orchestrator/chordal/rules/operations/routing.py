"""Which queue lane a ready operation waits in."""

from chordal.rules.graph_index import OperationRef
from chordal_shared.model.offers import PRIORITIES, QueueLane, queue_for_step
from chordal_shared.model.records import Operation


def queue_lane_of(ref: OperationRef, op: Operation | None = None) -> QueueLane:
    return QueueLane(queue_of(ref, op), lane_of(ref))


def queue_of(ref: OperationRef, op: Operation | None) -> str:
    if op is None or not (op.missing_step or op.version):
        return ref.node.queue
    return queue_for_step(ref.node.queue, op.missing_step or ref.node.impl or "", op.version)


def lane_of(ref: OperationRef) -> int:
    return PRIORITIES[ref.node.priority]
