"""Who a run's ready steps are waiting behind, and what its heavy steps are waiting for."""

from collections.abc import Iterator, Sequence

from chordal.engine.dispatch.local_queues import shared_queue
from chordal.engine.traits import StepTraits, request_of_node
from chordal_shared.errors import Refused
from chordal_shared.ledger import queues
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.queues import Share
from chordal_shared.ledger.workers import WorkerInfo
from chordal_shared.model.offers import LANES, whole_queue
from chordal_shared.model.plan import Node
from chordal_shared.model.requests import NO_REQUEST, Request
from chordal_shared.resources import in_words

LARGER_WORKER = "Start a larger one, or give a worker more with --cpus and --memory."
_MOST_READ = 1000
_MOST_NAMED = 3


def behind_whom(ledger: Ledger, group: str, run_id: str, served: Sequence[str]) -> Iterator[str]:
    """A phrase for each served queue in which the run waits for slots that others use or want."""
    in_use = queues.in_use(ledger)
    for own_lane, own in queues.shares_of_run(ledger, group, run_id).items():
        if not own.waiting or (queue := whole_queue(own_lane.queue)) not in served:
            continue
        groups = queues.shares(ledger, own_lane, most=_MOST_READ)
        others = []
        if (own_group := groups.pop(group, None)) is None or own_group.members > 1:
            runs = queues.shares(ledger, own_lane, group, most=_MOST_READ)
            runs.pop(run_id, None)
            if runs:
                count = own_group.members - 1 if own_group else len(runs)
                others.append(f"{_named('run', runs, count)} of its own group {group!r}")
        if groups:
            others.insert(0, _named("group", groups, in_use.get(own_lane, own).members - 1))
        others += [
            f"steps of {LANES[lane.lane]} priority"
            for lane, share in sorted(in_use.items())
            if shared_queue(lane.queue) == queue and lane.lane != own_lane.lane
            if share.running or lane.lane < own_lane.lane
        ]
        if others:
            yield f"a slot on queue {queue!r}, which it shares with {'; '.join(others)}"


def for_request(step: str, queue: str, request: Request, workers: Sequence[WorkerInfo]) -> str:
    """What a heavy step is waiting for, given the workers that have it."""
    if lack := unmet(queue, request, workers):
        return f"{lack}, for step {step!r}"
    return f"{in_words(request)} to be free on a worker of queue {queue!r}, for step {step!r}"


def unmet(queue: str, request: Request, workers: Sequence[WorkerInfo]) -> str | None:
    """The worker that is missing, if none of these could ever meet the request."""
    sizes = [worker.resources for worker in workers if worker.resources]
    if not sizes or any(size.covers(request) for size in sizes):
        return None
    largest = in_words(max(sizes, key=lambda size: (size.millicpus >= request.millicpus, size.memory, size)))
    return f"a worker on queue {queue!r} with {in_words(request)}, which none has (the largest has {largest})"


def check_requests(
    traits: StepTraits, nodes: Sequence[Node], workers: Sequence[WorkerInfo], cure: str
) -> None:
    """Refuses a node whose request none of the workers that have its step could ever meet."""
    for node in nodes:
        if (request := request_of_node(traits.of(node), node)) != NO_REQUEST:
            able = [one for one in workers if node.queue in one.queues and node.impl in one.steps]
            if lack := unmet(node.queue, request, able):
                raise Refused(f"node {node.id!r} needs {lack}. {cure}", code="CH-1111")


def _named(noun: str, shares: dict[str, Share], count: int) -> str:
    """Names those that hold the most, in an order that does not change from one moment to the next."""
    most = sorted(shares, key=lambda name: (-shares[name].weight, name))[:_MOST_NAMED]
    more = f" and {count - len(most):,} more" if count > len(most) else ""
    return f"{noun}{'s' * (count > 1)} {', '.join(map(repr, sorted(most)))}{more}"
