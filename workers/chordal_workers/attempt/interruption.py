"""How a timeout or a cancellation stops a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident


class Interrupted(KeyboardInterrupt):
    """Stops a step. The slot's signal handler raises it, and only while the `InterruptionGate` is open.

    It is a KeyboardInterrupt because asyncio swallows any other BaseException that lands in a callback,
    and because database drivers answer that one by cancelling their query.
    """


class InterruptionGate:
    """Says whether `thread`, in which signals land, is in a step's own code. Other threads have no say."""

    def __init__(self) -> None:
        self.thread = get_ident()
        self.is_open = False

    def allow(self, allowed: bool) -> None:
        if self.thread == get_ident():
            self.is_open = allowed

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Keeps interruptions out of the slot's own code when a step calls back into it."""
        before = self.is_open
        self.allow(False)
        try:
            yield
        finally:
            self.allow(before)
