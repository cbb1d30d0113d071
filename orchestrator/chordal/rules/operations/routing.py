"""Which queue lane a ready operation waits in."""

from chordal.rules.graph_index import OperationRef
from chordal_shared.model.offers import LANES, QueueLane, queue_for_step
from chordal_shared.model.records import Operation

HIGH, NORMAL, BULK, HUGE, LOW = range(len(LANES))
_LARGE_RUN, _HUGE_RUN = 64, 512


def queue_lane_of(ref: OperationRef, op: Operation | None = None) -> QueueLane:
    return QueueLane(queue_of(ref, op), lane_of(ref, op.index if op else 0))


def queue_of(ref: OperationRef, op: Operation | None) -> str:
    return queue_for_step(ref.node.queue, op.missing_step) if op and op.missing_step else ref.node.queue


def lane_of(ref: OperationRef, index: int = 0) -> int:
    """The operation's priority lane. `index` is that of its item, if it is the body of a loop with keys.

    Large runs and loops take lanes behind the rest, so that they cannot starve a smaller run. One that
    goes a step at a time cannot, and would itself wait for a whole backlog at every step.
    """
    priority = ref.node.priority
    if priority != "normal":
        return HIGH if priority == "high" else LOW
    scope, rank, lane = ref.scope, 1, NORMAL
    while True:
        if len(scope.nodes) > _LARGE_RUN and not scope.graph_index.sequential:
            lane = max(lane, BULK if len(scope.nodes) <= _HUGE_RUN else HUGE)
        if scope.owner is None:
            return lane if rank <= _LARGE_RUN else max(lane, BULK if rank <= _HUGE_RUN else HUGE)
        if (loop := scope.owner.node.loop) and loop.max_concurrency > 1:
            if isinstance(scope.label, int):
                rank *= scope.label + 1
            elif scope is ref.scope:
                rank *= index + 1
            else:  # A key does not say how far down the list its item is.
                rank *= min(loop.max_concurrency, _LARGE_RUN + 1)
        scope = scope.owner.scope
