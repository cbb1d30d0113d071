"""How long each step takes, as measured across runs. It decides only how steps share Celery tasks."""

import math
import time

import msgspec

from chordal_shared import identities
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write
from chordal_shared.model.plan import Node

QUICK = 0.005
"""About what a Celery message costs."""
_FLOOR = 1e-5
_KEPT_FOR = 7 * 86400
_MOST_KEYS = 20_000


class _Pace(msgspec.Struct, gc=False):
    typical: float = 0.0
    """A running geometric mean, which a rare slow call hardly moves. Zero if unmeasured."""
    peak: float = 0.0
    samples: int = 0
    told: tuple[float, float] = (0.0, 0.0)
    stale_at: float = 0.0


class StepDurations:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._known: dict[str, _Pace] = {}
        self._untold: dict[str, _Pace] = {}

    def seconds(self, node: Node) -> float | None:
        """None if the step has not been measured."""
        pace = self._look_up(node.impl or "")
        if node.config and pace.peak >= QUICK:
            # Some calls are slow, and the config may be what tells them apart.
            return self._look_up(_key_with_config(node)).typical or pace.peak
        return pace.typical or None

    def observe(self, node: Node, seconds: float) -> None:
        pace = self._observe(node.impl or "", seconds)
        if node.config and pace.peak >= QUICK:
            self._observe(_key_with_config(node), seconds)

    def share(self, write: Write) -> None:
        while self._untold:
            key, pace = self._untold.popitem()
            pace.told = pace.typical, pace.peak
            write.command("SET", self._ledger.keys.pace(key), f"{pace.typical} {pace.peak}", "EX", _KEPT_FOR)

    def _observe(self, key: str, seconds: float) -> _Pace:
        pace = self._known.get(key) or self._look_up(key)
        seconds = max(seconds, _FLOOR)
        pace.samples += 1
        weight = max(1 / pace.samples, 0.15)
        pace.typical = pace.typical * (seconds / pace.typical) ** weight if pace.typical else seconds
        pace.peak = max(seconds, pace.peak * 0.95)
        pace.stale_at = time.monotonic() + 1.0
        typical, peak = pace.told
        crossed = (typical < QUICK, peak < QUICK) != (pace.typical < QUICK, pace.peak < QUICK)
        if not typical or crossed or abs(math.log(pace.typical / typical)) > 1:
            self._untold[key] = pace
        return pace

    def _look_up(self, key: str) -> _Pace:
        pace, now = self._known.get(key), time.monotonic()
        if pace is None or now > pace.stale_at:
            if len(self._known) > _MOST_KEYS:
                self._known = {}
            pace = self._known[key] = _Pace(stale_at=now + 0.02)
            if text := self._ledger.connection.call("GET", self._ledger.keys.pace(key)):
                typical, peak = map(float, text.split())
                pace = self._known[key] = _Pace(typical, peak, 1, (typical, peak), now + 1.0)
        return pace


def _key_with_config(node: Node) -> str:
    return f"{node.impl}:{identities.digest(msgspec.json.encode(node.config, order='sorted'))[-16:]}"
