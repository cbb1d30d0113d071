"""What an attempt printed and logged, and the form of its text when the middle has been left out."""

import re

import msgspec

LOG_LIMIT = 64_000
"""In characters. Half of them are from the start of a log, and half from its end."""
_GAP = re.compile(r"\n\[([0-9]+) characters left out\]\n")
_OPENING = 200


class Log(msgspec.Struct, frozen=True):
    """What one attempt, or a probe of it, printed and logged. `time` is when it ended, or last grew."""

    node: str
    operation: str
    attempt: int
    time: float
    text: str

    @property
    def length(self) -> int:
        """How many characters were written, with those that are left out."""
        gap = self._gap()
        return len(self.text) + (int(gap[1]) - len(gap[0]) if gap else 0)

    @property
    def tail_length(self) -> int:
        """How many of the last characters that were written are kept, with none left out between them."""
        gap = self._gap()
        return len(self.text) - (gap.end() if gap else 0)

    def after(self, length: int) -> str:
        """What is kept of all that followed the first `length` characters."""
        if (gap := self._gap()) is None:
            return self.text[length:]
        head, tail = self.text[: gap.start()][length:], self.text[gap.end() :]
        if (new := self.length - length) <= len(tail):
            return tail[len(tail) - new :] if new > 0 else ""
        return shortened(head, tail, new)

    def continues(self, earlier: "Log") -> bool:
        """Whether this is a later state of that log. An attempt shares its number with its probes."""
        is_same_attempt = (self.operation, self.attempt) == (earlier.operation, earlier.attempt)
        return is_same_attempt and self.text.startswith(earlier.text[:_OPENING])

    def _gap(self) -> re.Match[str] | None:
        return _GAP.match(self.text, LOG_LIMIT // 2) or _GAP.search(self.text, 0, LOG_LIMIT // 2)


def shortened(head: str, tail: str, length: int) -> str:
    """The text of a log of that length, of which only the two ends are kept."""
    gap = length - len(head) - len(tail)
    return f"{head}\n[{gap} characters left out]\n{tail}" if gap > 0 else head + tail
