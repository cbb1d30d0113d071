"""Opens a run by its id, wherever it is."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from chordal.engine.engine import Engine
from chordal.history.live import LiveView
from chordal.history.removed import RemovedView
from chordal.history.sealed.lookup import find_view, require_summary
from chordal.history.unreadable import Unreadable, reading_run
from chordal.history.view import RunView
from chordal_shared.ledger import glances, summaries
from chordal_shared.ledger.glances import Glance
from chordal_shared.ledger.write import RunGone
from chordal_shared.model.fields import HEAD

T = TypeVar("T")
_NOTHING_KNOWN = Glance()


def glance_at(engine: Engine, run_ids: Sequence[str], wait: float = 0.0) -> list[Glance]:
    """Reads ahead for `read_run`. If a run is damaged it learns nothing, so that each is read by itself."""
    with suppress(Unreadable), reading_run(""):
        return glances.take(engine.ledger, run_ids, wait)
    return [_NOTHING_KNOWN] * len(run_ids)


def read_run(
    engine: Engine, run_id: str, reader: Callable[[RunView], T], glance: Glance = _NOTHING_KNOWN
) -> T:
    """Returns what `reader` makes of the run. Raises `NotFound` or `Unreadable`.

    A run can be sealed while it is being read, and `reader` is then called again with its bundle. So it must
    change nothing, and must finish reading before it returns.
    """
    return engine.ledger.connection.confirmed(lambda: _read(engine, run_id, reader, glance))


def _read(engine: Engine, run_id: str, reader: Callable[[RunView], T], glance: Glance) -> T:
    with reading_run(run_id):
        if glance.fields is None or HEAD in glance.fields:
            with suppress(RunGone):
                return reader(LiveView(engine, run_id, glance.fields))
        summary = summaries.decode(glance.summary) if glance.summary else require_summary(engine, run_id)
        is_removed = summary.evidence == "removed"
        return reader(RemovedView(run_id, summary) if is_removed else find_view(engine, run_id, summary))
