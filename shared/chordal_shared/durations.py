"""A length of time as Python callers give it: seconds, or a `timedelta`."""

import math
from datetime import timedelta

from chordal_shared.errors import Refused

Duration = float | timedelta


def in_seconds(duration: Duration) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def usable_seconds(given: object) -> float | None:
    """None unless it is a duration, finite and not negative."""
    seconds = in_seconds(given) if isinstance(given, int | float | timedelta) else None
    return seconds if seconds is not None and 0 <= seconds < math.inf else None


def checked_timeout(timeout: object) -> float:
    """The seconds to wait, which for None have no end. Raises `Refused` unless it is a number."""
    if timeout is None:
        return math.inf
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or math.isnan(timeout):
        raise Refused(f"timeout is {timeout!r:.100}; give a number of seconds, or None")
    return timeout
