"""What a probe can find out about an effect."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Committed:
    """The effect took place. `outputs` is what the step would have returned."""

    outputs: Any = None


@dataclass(frozen=True, slots=True)
class Absent:
    """The remote system has no trace of the effect."""

    detail: str = ""


@dataclass(frozen=True, slots=True)
class Conflicting:
    """The remote system holds something under this key that is not this effect."""

    detail: str = ""


@dataclass(frozen=True, slots=True)
class Indeterminate:
    """The remote system cannot say yet."""

    detail: str = ""


ProbeResult = Committed | Absent | Conflicting | Indeterminate
