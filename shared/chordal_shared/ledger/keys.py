"""Every key of the ledger."""

from chordal_shared.model.offers import LANES, QueueLane, whole_queue

FIRST_LEDGER_FORMAT, LEDGER_FORMAT = "1", "2"
LANE_SEPARATOR = "|"


def broker_prefix(namespace: str) -> str:
    """What all of Celery's own keys begin with."""
    return f"chordal:{namespace}:celery:"


class Keys:
    def __init__(self, namespace: str) -> None:
        self.prefix = prefix = f"chordal:{namespace}:"
        self.broker = broker_prefix(namespace)
        self.fleet = prefix + "fleet"  # hash: format, id, epoch, counts of writes, the store, its last mark
        self.shared = prefix + "shared"  # hash: records that span runs, such as limits
        self.runs = prefix + "runs"  # zset: run id by time of submission
        self.ended = prefix + "ended"  # zset: runs that wait to be sealed, by time of ending
        self.sealed = prefix + "sealed"  # hash: run id to the summary that outlives its records
        self.timers = prefix + "timers"  # zset: deferred tasks by due time
        self.offers = prefix + "offers"  # hash: unclaimed offers by id
        self.lines = prefix + "lines"  # set: names of the queue lanes ever used
        self.passed = prefix + "passed"  # hash: queue lane to when its last claimed message was sent
        self.assignments = prefix + "hands"  # hash: slot to the offer that it holds
        self.leases = prefix + "leases"  # zset: slots by expiry
        self.suspects = prefix + "suspects"  # set: slots that may still send a request in doubt
        self.workers = prefix + "workers"  # hash: worker name to what it serves
        self.workers_seen = prefix + "workers-seen"  # zset: worker names by expiry
        self.conflicts = prefix + "conflicts"  # hash: second receipts
        self.metrics = prefix + "metrics"  # hash: fleet-wide counters
        self.notices = prefix + "notices"  # stream: runs held or failed
        self.actions = prefix + "actions"  # stream: what operators did
        self.untraced = prefix + "untraced"  # stream: ended runs whose trace has not been sent
        # `notices-aside` and `untraced-aside`, streams: entries of those two that were refused twice
        self.schedules = prefix + "schedules"  # hash: schedules by name
        self.schedules_due = prefix + "schedules-due"  # zset: their names by when to look at them
        self.followed_runs = prefix + "crews"  # hash: in local mode, the run that each command follows
        self.marking = prefix + "marking"  # string: somebody has just left a mark in the store

    def run(self, run_id: str) -> str:
        """hash: the run's operations, counters and other records"""
        return f"{self.prefix}run:{run_id}"

    def log(self, run_id: str) -> str:
        """list: one entry of events for each write"""
        return f"{self.prefix}log:{run_id}"

    def blobs(self, run_id: str) -> str:
        """hash: values by digest, too large for a record but not in the store"""
        return f"{self.prefix}blobs:{run_id}"

    def staged(self, token: str) -> str:
        """hash, expiring: what a resume, fork or replay will start with, until it becomes the run's hash"""
        return f"{self.prefix}staged:{token}"

    def completion(self, run_id: str) -> str:
        """stream: gets an entry when the run ends, for clients to block on"""
        return f"{self.prefix}bell:{run_id}"

    def plan(self, key: str) -> str:
        """hash: a plan, its documents, and how many runs use it"""
        return f"{self.prefix}plan:{key}"

    def index(self, name: str) -> str:
        """zset, in text order: `RUN\\nOPERATION` for `effects`, `conflicts` and `inbox`"""
        return f"{self.prefix}index:{name}"

    def writer(self, writer_id: str) -> str:
        """string: a writer's last serial number and reply, which makes a repeated write harmless"""
        return f"{self.prefix}writer:{writer_id}"

    def sent(self, queue_lane: QueueLane) -> str:
        """zset: unclaimed offers that have a message, by time sent"""
        return f"{self.prefix}sent:{queue_lane.name}"

    def pool(self, queue_lane: QueueLane) -> str:
        """zset: unclaimed pooled offers, by time offered"""
        return f"{self.prefix}pool:{queue_lane.name}"

    def wakes(self, queue_lane: QueueLane) -> str:
        """zset: undelivered messages that wake a slot for the pool, by time sent"""
        return f"{self.prefix}wakes:{queue_lane.name}"

    def idle_waiter(self, queue: str) -> str:
        """string: the queue lane of the one slot that waits a moment for more pooled work"""
        return f"{self.prefix}lingerer:{queue}"

    def wake_up(self, queue: str) -> str:
        """list: what that slot blocks on"""
        return f"{self.prefix}nudge:{queue}"

    def load(self, queue: str) -> str:
        """set: unclaimed offers and busy slots; autoscalers read its size"""
        return f"{self.prefix}load:{whole_queue(queue)}"

    def relaying(self, name: str) -> str:
        """string: somebody has the turn to call the webhook, or to send traces"""
        return f"{self.prefix}relaying:{name}"

    def duration(self, key: str) -> str:
        """string: how long a step usually takes"""
        return f"{self.prefix}pace:{key}"

    def gone(self, slot: str) -> str:
        """string: when the slot's process and its children were known to be gone"""
        return f"{self.prefix}gone:{slot}"

    def alive(self, slot: str) -> str:
        """string: a suspect slot was just seen alive"""
        return f"{self.prefix}alive:{slot}"

    def messages(self, queue_lane: QueueLane) -> str:
        """list: Celery's messages for the queue lane"""
        return (
            self.broker + queue_lane.queue + (f"{LANE_SEPARATOR}{queue_lane.lane}" if queue_lane.lane else "")
        )

    def bindings(self, queue: str) -> list[str]:
        """sets: Celery's notes that the queue exists"""
        return [f"{self.broker}_kombu.{kind}.{queue}" for kind in ("binding", "binding_permanent")]

    def all_messages(self, queues: tuple[str, ...]) -> list[str]:
        return [self.messages(QueueLane(queue, lane)) for queue in queues for lane in range(len(LANES))]
