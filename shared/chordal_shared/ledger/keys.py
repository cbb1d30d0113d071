"""Every key of the ledger."""

from collections.abc import Callable

from chordal_shared.model.offers import LANES, QueueLane, whole_queue

FIRST_LEDGER_FORMAT, LEDGER_FORMAT = "1", "2"
LANE_SEPARATOR = "|"


def _by_id(prefix: str) -> Callable[[str], str]:
    """Names the keys of a kind that has many, such as one for each run."""
    return prefix.__add__


class Keys:
    def __init__(self, namespace: str, *, in_cluster: bool = False) -> None:
        self.in_cluster = in_cluster
        # A cluster keeps together the keys that have the same text in braces.
        self.prefix = prefix = f"chordal:{{{namespace}}}:" if in_cluster else f"chordal:{namespace}:"
        self.broker = prefix + "celery:"  # what all of Celery's own keys begin with
        self.fleet = prefix + "fleet"  # hash: format, id, epoch, term, counts of writes, the store, its mark
        self.confirmed = prefix + "confirmed"  # string: set anew before each wait for replicas
        self.absent = prefix + "absent"  # never exists
        self.shared = prefix + "shared"  # hash: records that span runs, such as limits
        self.lists = prefix + "lists"  # hash: the name of each list of runs to when it last gained one
        self.unsorted = prefix + "runs"  # zset: runs that are in no list yet, by time of submission
        self.ended = prefix + "ended"  # zset: runs that wait to be sealed, by time of ending
        self.sealed = prefix + "sealed"  # hash: run id to the summary that outlives its records
        self.permits = prefix + "permits"  # zset, in text order: who holds and who waits under each limit
        self.timers = prefix + "timers"  # zset: deferred tasks by due time
        self.offers = prefix + "offers"  # hash: unclaimed offers by id
        self.lines = prefix + "lines"  # set: names of the queue lanes ever used
        self.passed = prefix + "passed"  # hash: queue lane to when its last claimed message was sent
        self.first_assignments = prefix + "hands"  # hash: in Chordal 0.1.0, slot to the offer that it holds
        self.lane_shares = prefix + "shares"  # hash: what waits and runs in each queue lane
        self.code = prefix + "code"  # set: each code digest that a step has had, with the step's name
        self.traits = prefix + "traits"  # hash: what workers have said of each step
        self.leases = prefix + "leases"  # zset: slots by expiry
        self.suspects = prefix + "suspects"  # set: slots that may still send a request in doubt
        self.workers = prefix + "workers"  # hash: worker name to what it serves
        self.workers_seen = prefix + "workers-seen"  # zset: worker names by expiry
        self.workers_memory = prefix + "workers-memory"  # hash: worker name to the bytes that it uses
        self.conflicts = prefix + "conflicts"  # hash: second receipts
        self.metrics = prefix + "metrics"  # hash: fleet-wide counters
        self.workflow_metrics = prefix + "workflow-metrics"  # hash: counters for each workflow
        self.workflow_labels = (
            prefix + "workflow-labels"
        )  # set: the workflows that have counters of their own
        self.notices = prefix + "notices"  # stream: runs held or failed
        self.actions = prefix + "actions"  # stream: what operators did
        self.untraced = prefix + "untraced"  # stream: ended runs whose trace has not been sent
        # `notices-aside` and `untraced-aside`, streams: entries of those two that were refused twice
        self.schedules = prefix + "schedules"  # hash: schedules by name
        self.schedules_due = prefix + "schedules-due"  # zset: their names by when to look at them
        self.followed_runs = prefix + "crews"  # hash: in local mode, the run that each command follows
        self.marking = prefix + "marking"  # string: somebody has just left a mark in the store

        # By run id.
        self.run = _by_id(prefix + "run:")  # hash: the run's operations, counters and other records
        self.log = _by_id(prefix + "log:")  # list: one entry of events for each write
        self.blobs = _by_id(prefix + "blobs:")  # hash: values by digest, too large for a record, in no store
        self.live_logs = _by_id(prefix + "live-logs:")  # hash: the logs of attempts that have not reported
        self.completion = _by_id(prefix + "bell:")  # stream: an entry at its end, for clients to block on

        # By slot.
        self.assignments = _by_id(prefix + "hands:")  # hash: the offers that it holds, by name
        self.gone = _by_id(prefix + "gone:")  # string: when its process and children were known to be gone
        self.alive = _by_id(prefix + "alive:")  # string: a suspect slot was just seen alive

        # By worker.
        self.worker_steps = _by_id(prefix + "worker-steps:")  # hash, expiring: its attempts, by outcome

        # By queue.
        self.idle_waiter = _by_id(prefix + "lingerer:")  # string: the queue lane of its one idle waiter
        self.wake_up = _by_id(prefix + "nudge:")  # list: what that slot blocks on, for more pooled work

        # By a name or an id of their own.
        self.staged = _by_id(prefix + "staged:")  # hash, expiring: what a resume, fork or replay starts with
        self.plan = _by_id(prefix + "plan:")  # hash: a plan, its documents, and how many runs use it
        self.listed = _by_id(prefix + "listed:")  # zset: a list of runs, by time of submission
        self.index = _by_id(prefix + "index:")  # zset, in text order: operations that may need a person
        self.writer = _by_id(prefix + "writer:")  # string: a writer's last serial number and reply
        self.relaying = _by_id(prefix + "relaying:")  # string: the turn to call the webhook or send traces
        self.session = _by_id(prefix + "session:")  # string, expiring: who has signed in to Flower
        self.recent_steps = _by_id(prefix + "steps-at:")  # hash, expiring: one second's attempts, by queue
        self.duration = _by_id(prefix + "pace:")  # string: how long a step usually takes

        # Only Lua names these, and some more that `shares.lua` lists.
        # reserved:WORKER, string: what its heavy steps hold of its CPUs and memory
        # spent:OFFER, string, expiring: the kind of a chord's member that has gone ahead of its message
        # overlapping:QUEUE, set: the part of the queue's load that overlaps; autoscalers read its size

    def sent(self, queue_lane: QueueLane) -> str:
        """zset: unclaimed offers that have a message, by time sent"""
        return f"{self.prefix}sent:{queue_lane.name}"

    def pool(self, queue_lane: QueueLane) -> str:
        """zset: unclaimed pooled offers, by time offered"""
        return f"{self.prefix}pool:{queue_lane.name}"

    def heavy(self, queue_lane: QueueLane) -> str:
        """zset: the same for heavy steps, which wait for a worker to have room"""
        return f"{self.prefix}heavy:{queue_lane.name}"

    def unclaimed(self, queue_lane: QueueLane) -> tuple[str, str, str]:
        return self.sent(queue_lane), self.pool(queue_lane), self.heavy(queue_lane)

    def lone(self, queue_lane: QueueLane) -> str:
        """string: a quick batch that is all the work in the queue lane, and so has no share"""
        return f"{self.prefix}lone:{queue_lane.name}"

    def shares(self, queue_lane: QueueLane, group: str | None = None) -> str:
        """hash: the share of each group in the queue lane, or of each run of one group"""
        return f"{self.prefix}shares:{queue_lane.name}" + ("" if group is None else f":{group}")

    def offers_of_run(self, queue_lane: QueueLane, run_id: str, kind: str) -> str:
        """zset: a run's unclaimed offers of one kind, each as its id, `#` and its number of steps"""
        return f"{self.prefix}waiting:{kind}:{queue_lane.name}:{run_id}"

    def wakes(self, queue_lane: QueueLane) -> str:
        """zset: undelivered messages that wake a slot for the pool, by time sent"""
        return f"{self.prefix}wakes:{queue_lane.name}"

    def load(self, queue: str) -> str:
        """set: steps that are ready or running; autoscalers read its size"""
        return f"{self.prefix}load:{whole_queue(queue)}"

    def messages(self, queue_lane: QueueLane) -> str:
        """list: Celery's messages for the queue lane"""
        suffix = f"{LANE_SEPARATOR}{queue_lane.lane}" if queue_lane.lane else ""
        return self.broker + queue_lane.queue + suffix

    def bindings(self, queue: str) -> list[str]:
        """sets: Celery's notes that the queue exists"""
        return [f"{self.broker}_kombu.{kind}.{queue}" for kind in ("binding", "binding_permanent")]

    def all_messages(self, queues: tuple[str, ...]) -> list[str]:
        return [self.messages(QueueLane(queue, lane)) for queue in queues for lane in range(len(LANES))]
