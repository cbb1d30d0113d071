"""Runs a workflow by the real rules, with scripted steps and a virtual clock, and no server."""

from chordal.testing.simulation.answers import Fail, Ok, Silence, Timeout
from chordal.testing.simulation.results import Simulated
from chordal.testing.simulation.simulation import Simulation, simulate

__all__ = ["Fail", "Ok", "Silence", "Simulated", "Simulation", "Timeout", "simulate"]
