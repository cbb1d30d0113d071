"""How long steps take, counted in each slot and added to the fleet's counters at most once a second."""

import time
from bisect import bisect_left

from chordal_shared.ledger.write import Write

BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0, 3600.0, float("inf"))
SHARE_EVERY = 1.0
COUNTER = "latency"
"""Fields are `latency:BOUND:STEP` for a bucket and `latency:sum:STEP` for the microseconds in all."""


class Latencies:
    """`untold` has, for each step, a count for each bucket and then the sum of the seconds."""

    def __init__(self) -> None:
        self.untold: dict[str, list[float]] = {}
        self._due_at = 0.0

    def observe(self, step: str, seconds: float) -> None:
        counts = self.untold.get(step) or self.untold.setdefault(step, [0] * (len(BUCKETS) + 1))
        counts[bisect_left(BUCKETS, seconds)] += 1
        counts[-1] += seconds

    def share(self, write: Write) -> bool:
        """If it returns true, call `shared` once the write has been applied."""
        if not self.untold or time.monotonic() < self._due_at:
            return False
        for step, (*counts, seconds) in self.untold.items():
            for part, amount in (*zip(BUCKETS, counts, strict=True), ("sum", seconds * 1e6)):
                if amount:
                    write.command("HINCRBY", write.keys.metrics, f"{COUNTER}:{part}:{step}", f"{amount:.0f}")
        return True

    def shared(self) -> None:
        self.untold, self._due_at = {}, time.monotonic() + SHARE_EVERY
