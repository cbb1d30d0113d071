"""Which queue lane a ready operation waits in."""

from chordal.rules.graph_index import OperationRef
from chordal_shared.model.offers import LANES, Line, queue_for_step
from chordal_shared.model.records import Operation

HIGH, NORMAL, BULK, HUGE, LOW = range(len(LANES))
_LARGE_RUN, _HUGE_RUN = 64, 512


def line_of(at: OperationRef, op: Operation | None = None) -> Line:
    return Line(queue_of(at, op), lane_of(at))


def queue_of(at: OperationRef, op: Operation | None) -> str:
    return queue_for_step(at.node.queue, op.missing_step) if op and op.missing_step else at.node.queue


def lane_of(at: OperationRef) -> int:
    """The operation's priority lane.

    Large runs and loops take lanes behind the rest, so that they cannot starve a smaller run. One that
    goes a step at a time cannot, and would itself wait for a whole backlog at every step.
    """
    priority = at.node.priority
    if priority != "normal":
        return HIGH if priority == "high" else LOW
    frame, rank, lane = at.frame, 1, NORMAL
    while True:
        if len(frame.nodes) > _LARGE_RUN and not frame.graph_index.sequential:
            lane = max(lane, BULK if len(frame.nodes) <= _HUGE_RUN else HUGE)
        if frame.owner is None:
            return lane if rank <= _LARGE_RUN else max(lane, BULK if rank <= _HUGE_RUN else HUGE)
        if (loop := frame.owner.node.loop) and loop.max_concurrency > 1:
            rank *= frame.index + 1
        frame = frame.owner.frame
