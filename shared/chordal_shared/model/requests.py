"""What a step needs of a worker."""

from typing import NamedTuple

import msgspec


class Request(NamedTuple):
    """An amount of CPU and memory: what a heavy step asks for, or what a worker has."""

    millicpus: int = 0
    memory: int = 0
    """In bytes."""

    @property
    def kind(self) -> str:
        """The kind of an offer that asks for this."""
        return f"c{self.millicpus}m{self.memory}"

    @classmethod
    def of_kind(cls, kind: str) -> "Request":
        return cls(*map(int, kind[1:].split("m")))

    def over(self, other: "Request") -> "Request":
        """Its own amounts, and the other's where it has none."""
        return Request(self.millicpus or other.millicpus, self.memory or other.memory)

    def covers(self, other: "Request") -> bool:
        return self.millicpus >= other.millicpus and self.memory >= other.memory


NO_REQUEST = Request()
BOUNDLESS = Request(10**14, 10**14)


class Traits(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What a step's code says about how it is to be run."""

    overlaps: bool = False
    request: Request = NO_REQUEST
    is_idempotent: bool = True
    is_recoverable: bool = False
    """Whether it has a probe or a dedup window."""
