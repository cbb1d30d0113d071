"""What a process knows of the ledger's past, by which it notices that writes have been lost.

The ledger counts its writes, and a process shows it the highest count that it has seen. A ledger that has
not got so far has been restored. But one that has lost a few writes in a failover soon makes up the count.
So each primary has a *term*. At its first write the count leaps ahead, by an amount that no other primary
would choose, and the ledger keeps the *gap*. A count in a gap was reached by an earlier primary, with writes
that this one never got.
"""

import threading
from collections.abc import Iterable
from typing import NamedTuple


class Term(NamedTuple):
    """The time for which one server has been the primary. A ledger that was never replicated has none."""

    text: str = ""
    first_count: int = 0
    began: float = 0.0
    """By that server's clock. Earlier times in the ledger are by another."""

    @classmethod
    def parse(cls, text: str | None) -> "Term":
        if not text:
            return cls()
        _, count, milliseconds = text.split()
        return cls(text, int(count), int(milliseconds) / 1000)


class KnownCounts:
    """The counts that the ledger is known to have reached, and which of them it has yet to be shown."""

    def __init__(self, highest: int) -> None:
        self.highest = highest
        self.unshown: frozenset[int] = frozenset()
        self._shown: set[int] = set()
        self._lock = threading.Lock()

    def hear(self, counts: Iterable[int], term: Term) -> bool:
        """Returns whether any is news. `highest` vouches only for the lower counts of its own term."""
        doubtful = {count for count in counts if count > self.highest or 0 < count < term.first_count}
        if not (news := doubtful - self._shown - self.unshown):
            return False
        with self._lock:
            self.unshown |= news
        return True

    def accept(self, count: int, shown: frozenset[int], term: Term) -> None:
        """Notes the count in the reply to a write that showed `highest` and those others."""
        if shown:
            with self._lock:
                self.unshown -= shown
                self._shown.update(each for each in shown if each < term.first_count)
        if count > self.highest:
            self.highest = count
        elif count < term.first_count:
            self.hear((count,), term)  # Another thread has reached a later primary meanwhile.
