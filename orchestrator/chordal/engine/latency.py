"""How long steps take and how they end, counted in each slot and written at most once a second."""

import time
from bisect import bisect_left
from collections import defaultdict

from chordal_shared.ledger import ended_steps, metrics
from chordal_shared.ledger.slots import worker_of
from chordal_shared.ledger.write import Write

BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0, 3600.0, float("inf"))
SHARE_EVERY = 1.0
COUNTER = "latency"
"""Fields are `latency:BOUND:STEP` for a bucket and `latency:sum:STEP` for the microseconds in all."""


class Latencies:
    """A histogram for each step. In `unshared`, it is a count for each bucket and then the sum."""

    def __init__(self, slot: str = "") -> None:
        self.unshared: dict[str, list[float]] = {}
        self.ended: defaultdict[tuple[str, str], int] = defaultdict(int)
        """The same attempts, by queue and outcome."""
        self._worker = worker_of(slot)
        self._due_at = 0.0

    def observe(self, step: str, seconds: float) -> None:
        counts = self.unshared.get(step) or self.unshared.setdefault(step, [0] * (len(BUCKETS) + 1))
        counts[bisect_left(BUCKETS, seconds)] += 1
        counts[-1] += seconds

    @property
    def is_overdue(self) -> bool:
        """Whether no write has come by to carry the counts."""
        return bool(self.unshared) and time.monotonic() > self._due_at + SHARE_EVERY / 2

    def hurry(self) -> None:
        """Has the next write carry the counts, as it may be the slot's last."""
        self._due_at = min(self._due_at, time.monotonic())

    def share(self, write: Write) -> bool:
        """Adds the counts to the write if they are due. If so, call `shared` once it is applied."""
        if not self.unshared or time.monotonic() < self._due_at:
            return False
        for step, (*counts, seconds) in self.unshared.items():
            for part, amount in (*zip(BUCKETS, counts, strict=True), ("sum", seconds * 1e6)):
                if amount:
                    metrics.add(write, f"{COUNTER}:{part}:{step}", round(amount))
        for (queue, outcome), count in self.ended.items():
            ended_steps.add(write, self._worker, queue, outcome, count)
        return True

    def shared(self) -> None:
        self.unshared, self._due_at = {}, time.monotonic() + SHARE_EVERY
        self.ended.clear()
