"""Reads the operations of a fleet-wide index, such as the inbox, a page of them in a round trip."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, TypeVar

import msgspec

from chordal.engine.engine import Engine
from chordal.engine.snapshot import RunSnapshot, refresh_all
from chordal.history.unreadable import passing_over, warn
from chordal_shared.ledger import indexes
from chordal_shared.ledger.write import RunGone
from chordal_shared.model.fields import HEAD
from chordal_shared.model.records import Operation

T = TypeVar("T")
_decode = msgspec.json.Decoder(Operation).decode


class OpenOperation(NamedTuple):
    run: RunSnapshot
    id: str

    def read(self) -> Operation:
        """Its record, as it was when the index was read."""
        self.run.fill_in((self.id,))
        return _decode(self.run.texts[self.id] or "{}")


def open_operations(engine: Engine, index: str, run_id: str | None) -> Iterator[OpenOperation]:
    """Those of one run, or of all, in order of run id."""
    for entries in indexes.pages(engine.ledger, index, run_id):
        by_run = groupby(map(indexes.split, entries), itemgetter(0))
        wanted = [(engine.new_snapshot(run), [HEAD, *(name for _, name in own)]) for run, own in by_run]
        refresh_all(engine.ledger, wanted)
        yield from (OpenOperation(run, name) for run, names in wanted for name in names[1:])


def readable(found: Iterable[OpenOperation], read: Callable[[OpenOperation], T | None]) -> Iterator[T]:
    """Yields what `read` gives for each. One that cannot be read is left out, with a warning."""
    warn_once = cache(warn)
    for one in found:
        try:
            result = read(one)
        except Exception:  # Entering the two managers for every operation would take as long as reading it.
            with suppress(RunGone), passing_over(one.run.id, warn_once):
                raise
        else:
            if result is not None:
                yield result
