"""How many attempts of steps have ended, and how: in each queue, on each worker, and in the last minute."""

from collections import Counter
from collections.abc import Sequence

from chordal_shared.ledger import metrics
from chordal_shared.ledger.connection import pairs
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write

COUNTER = "steps"
"""The fleet's counters are `steps:OUTCOME:QUEUE`."""
OUTCOMES = ("succeeded", "failed", "cancelled", "unknown")
RECENT_SECONDS = 60
KEPT_FOR = 86400
"""How long a worker's counts last. Each of its heartbeats starts that time again."""


def add(write: Write, worker: str, queue: str, outcome: str, count: int) -> None:
    keys = write.keys
    metrics.add(write, f"{COUNTER}:{outcome}:{queue}", count)
    write.command("HINCRBY", keys.worker_steps(worker), outcome, count)
    write.command("EXPIRE", keys.worker_steps(worker), KEPT_FOR)
    write.commands.append(("tally_second", keys.recent_steps(""), queue, count, 2 * RECENT_SECONDS))


def of_workers(ledger: Ledger, workers: Sequence[str]) -> list[dict[str, int]]:
    """Each worker's count of each outcome, since it started."""
    reads = [("HMGET", ledger.keys.worker_steps(worker), *OUTCOMES) for worker in workers]
    return [
        {outcome: int(count or 0) for outcome, count in zip(OUTCOMES, counts, strict=True)}
        for counts in (ledger.connection.batch(reads) if reads else ())
    ]


def recently(ledger: Ledger) -> Counter[str]:
    """Each queue's count for the last `RECENT_SECONDS`."""
    now, found = int(ledger.now()), Counter[str]()
    reads = [("HGETALL", ledger.keys.recent_steps(str(now - ago))) for ago in range(RECENT_SECONDS)]
    for second in ledger.connection.batch(reads):
        found.update({queue: int(count) for queue, count in pairs(second)})
    return found
