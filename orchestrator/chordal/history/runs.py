"""Opens a run by its id, wherever it is."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from chordal.engine.engine import Engine
from chordal.history.live import LiveView
from chordal.history.removed import RemovedView
from chordal.history.sealed.lookup import find_view, require_summary
from chordal.history.unreadable import reading_run
from chordal.history.view import RunView
from chordal_shared.ledger.write import RunGone

T = TypeVar("T")


def read_run(engine: Engine, run_id: str, reader: Callable[[RunView], T]) -> T:
    """Returns what `reader` makes of the run. Raises `NotFound` or `Unreadable`.

    A run can be sealed while it is being read, and `reader` is then called again with its bundle. So it must
    change nothing, and must finish reading before it returns.
    """
    with reading_run(run_id):
        with suppress(RunGone):
            return reader(LiveView(engine, run_id))
        summary = require_summary(engine, run_id)
        is_removed = summary.evidence == "removed"
        return reader(RemovedView(run_id, summary) if is_removed else find_view(engine, run_id, summary))
