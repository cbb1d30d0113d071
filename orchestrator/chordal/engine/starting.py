"""Lets a process that serves a fleet start before Redis has."""

import logging
import math
import signal
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from chordal_shared.ledger.connection import Unreachable
from chordal_shared.settings import Settings

log = logging.getLogger("chordal.ledger")

T = TypeVar("T")
_TRY_EVERY, _WARN_EVERY = 0.5, 15.0


def once_redis_answers(settings: Settings, action: Callable[[], T]) -> T:
    """Repeats the action while Redis is away, loading or short of replicas. Any other error is raised.

    Call it in the main thread: meanwhile SIGTERM and Ctrl-C end the process with status 0.
    """
    if settings.local or settings.url is None:
        return action()  # Nobody will start local mode's server again.
    handlers = {
        number: signal.signal(number, lambda *_: sys.exit(0)) for number in (signal.SIGINT, signal.SIGTERM)
    }
    warned_at = -math.inf
    try:
        while True:
            try:
                return action()
            except Unreachable as error:
                if time.monotonic() > warned_at + _WARN_EVERY:
                    warned_at = time.monotonic()
                    log.warning("waiting for Redis: %s", error)
                time.sleep(_TRY_EVERY)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
