"""Reads a run that another is to be built on."""

from collections.abc import Callable
from typing import TypeVar

from chordal.engine.documents import Prepared
from chordal.engine.engine import Engine
from chordal.history.runs import read_run
from chordal.history.view import RunView
from chordal_shared.errors import ChordalError, Refused

T = TypeVar("T")


def read_source(engine: Engine, run_id: str, reader: Callable[[RunView], T]) -> T:
    """As `read_run`, but refuses a run without its values. `chordal gc` may remove them at any moment."""
    try:
        return read_run(engine, run_id, lambda view: reader(with_values(view)))
    except ChordalError:
        read_run(engine, run_id, with_values)
        raise


def with_values(view: RunView) -> RunView:
    """Raises `Refused` if the run's values are gone, since nobody can then say what it did."""
    if view.erased or view.evidence == "removed":
        fate = "its values were erased" if view.erased else "its evidence was removed"
        raise Refused(f"nothing can be built on run {view.id!r}: {fate} by `chordal gc`", code="CH-1040")
    return view


def prepared_from(view: RunView) -> Prepared:
    """The plan that the run had."""
    return Prepared(view.program.plan, tuple(view.documents()))
