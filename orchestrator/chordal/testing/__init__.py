"""Tools for testing steps and workflows with no server.

`simulation` runs a workflow with scripted steps, and `crashes` runs a real step with a crash at each point.
Both stand on the fleet in `virtual`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chordal.testing.crashes import CrashReport, Finding, crash_test
    from chordal.testing.simulation import Fail, Ok, Silence, Simulated, Simulation, Timeout, simulate
else:

    def __getattr__(name: str) -> object:
        """Imports on first use, since pytest loads this package in every project that has Chordal."""
        if name not in __all__:
            raise AttributeError(f"module 'chordal.testing' has no attribute {name!r}")
        home = "crashes" if name in ("CrashReport", "Finding", "crash_test") else "simulation"
        return getattr(import_module(f"chordal.testing.{home}"), name)


__all__ = ["CrashReport", "Fail", "Finding", "Ok", "Silence", "Simulated", "Simulation", "Timeout"]
__all__ += ["crash_test", "simulate"]
