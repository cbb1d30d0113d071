"""Tools for testing steps and workflows with no server.

`simulation` runs a workflow with scripted steps, and `crashes` runs a real step with a crash at each point.
Both stand on the fleet in `virtual`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chordal.testing.crashes import crash_test as crash_test
    from chordal.testing.findings import CrashReport as CrashReport
    from chordal.testing.findings import Finding as Finding
    from chordal.testing.simulation import Fail as Fail
    from chordal.testing.simulation import Ok as Ok
    from chordal.testing.simulation import Silence as Silence
    from chordal.testing.simulation import Simulated as Simulated
    from chordal.testing.simulation import Simulation as Simulation
    from chordal.testing.simulation import Timeout as Timeout
    from chordal.testing.simulation import simulate as simulate

# Imported on first use, since pytest loads this package in every project that has Chordal installed.
_HOME_OF = {
    **dict.fromkeys(
        ("simulate", "Simulation", "Simulated", "Ok", "Fail", "Timeout", "Silence"),
        "chordal.testing.simulation",
    ),
    "crash_test": "chordal.testing.crashes",
    "CrashReport": "chordal.testing.findings",
    "Finding": "chordal.testing.findings",
}
__all__ = sorted(_HOME_OF)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOME_OF:
            raise AttributeError(f"module 'chordal.testing' has no attribute {name!r}")
        return getattr(import_module(_HOME_OF[name]), name)
