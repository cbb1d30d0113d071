"""How often Chordal's own processes look for cycles of garbage. Users' programs are left alone."""

import gc

_ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000
_OBJECTS_OF_A_WAITING_STEP = 40


def collect_rarely(waiting_steps: int = 0) -> None:
    """At Python's 700, a process keeps looking through its modules and its waiting steps."""
    gc.set_threshold(max(_ALLOCATIONS_BETWEEN_COLLECTIONS, _OBJECTS_OF_A_WAITING_STEP * waiting_steps))
