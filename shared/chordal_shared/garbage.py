"""How often Chordal's own processes look for cycles of garbage. Users' programs are left alone."""

import gc

_ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000


def collect_rarely() -> None:
    """At Python's 700, a process keeps looking through its modules and its waiting steps."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
