"""How long each step takes, as measured across runs. It decides only how steps share Celery tasks."""

import math
import time
from functools import lru_cache

import msgspec

from chordal_shared import identities
from chordal_shared.ledger import metrics
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write
from chordal_shared.model.plan import Node

QUICK = 0.005
"""About what a Celery message costs."""
_FLOOR = 1e-5
_ENOUGH_SAMPLES, _STEADY = 8, 1.5
_MOST_KEYS = 20_000


class _Estimate(msgspec.Struct, gc=False):
    typical: float = 0.0
    """A running geometric mean, which a rare slow call hardly moves. Zero if unmeasured."""
    peak: float = 0.0
    samples: int = 0
    shared: tuple[float, float] = (0.0, 0.0)
    """The typical and peak seconds that the ledger has."""
    stale_at: float = 0.0
    steady: tuple[float, float] = (0.0, 0.0)
    """A sample between these would change no decision, and is passed over."""


class StepDurations:
    """This process's estimates. One that has moved far goes to the ledger with the next write."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._known = lru_cache(_MOST_KEYS)(lambda key: _Estimate())
        self._unshared: dict[str, tuple[float, float]] = {}

    def seconds(self, node: Node) -> float | None:
        """How long the node's step typically takes, or None if it has not been measured."""
        stats = self._look_up(node.impl or "")
        if node.config and stats.peak >= QUICK:
            # Some calls are slow, and the config may be what tells them apart.
            return self._look_up(_key_with_config(node)).typical or stats.peak
        return stats.typical or None

    def observe(self, node: Node, seconds: float) -> None:
        stats = self._observe(node.impl or "", seconds)
        if node.config and stats.peak >= QUICK:
            self._observe(_key_with_config(node), seconds)

    def share(self, write: Write) -> None:
        while self._unshared:
            key, seconds = self._unshared.popitem()
            metrics.set_duration(write, key, *seconds)

    def _observe(self, key: str, seconds: float) -> _Estimate:
        low, high = (stats := self._known(key)).steady
        if low < seconds < high:
            return stats
        if not stats.stale_at:
            self._look_up(key)
        seconds = max(seconds, _FLOOR)
        stats.samples += 1
        weight = max(1 / stats.samples, 0.15)
        stats.typical = stats.typical * (seconds / stats.typical) ** weight if stats.typical else seconds
        stats.peak = max(seconds, stats.peak * 0.95)
        stats.stale_at = time.monotonic() + 1.0
        typical, peak = stats.shared
        crossed = (typical < QUICK, peak < QUICK) != (stats.typical < QUICK, stats.peak < QUICK)
        if not typical or crossed or abs(math.log(stats.typical / typical)) > 1:
            self._unshared[key] = stats.shared = stats.typical, stats.peak
        low, high = stats.typical / _STEADY, stats.typical * _STEADY
        is_clear = stats.samples >= _ENOUGH_SAMPLES and not low <= QUICK <= max(high, stats.peak)
        stats.steady = (low, high) if is_clear else (0.0, 0.0)
        return stats

    def _look_up(self, key: str) -> _Estimate:
        stats, now = self._known(key), time.monotonic()
        if now > stats.stale_at:
            stats.typical, stats.peak = stats.shared = metrics.duration(self._ledger, key)
            stats.samples, stats.stale_at = (1, now + 1.0) if stats.typical else (0, now + 0.02)
            stats.steady = 0.0, 0.0
        return stats


def _key_with_config(node: Node) -> str:
    return f"{node.impl}:{identities.digest(msgspec.json.encode(node.config, order='sorted'))[-16:]}"
