"""The periodic task that moves ended runs from the unsorted list to the lists that they belong in."""

from chordal.history.listing import UNFINISHED, describe_runs
from chordal_shared.ledger import lists
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.upgrading import is_upgraded

_LOOK_EVERY = 10.0
_BETWEEN_BATCHES = 0.02
_BATCH = 500


class Sorter:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._passed = 0

    def sort_runs(self) -> float:
        """Sorts one batch, and returns the seconds until the next."""
        batch = lists.unsorted(self._ledger, self._passed, _BATCH)
        # A ledger of the first format may have readers that know only the unsorted list.
        if not batch or not is_upgraded(self._ledger):
            self._passed = 0
            return _LOOK_EVERY
        found = describe_runs(self._ledger, dict.fromkeys(batch, 0.0))
        ended = [one for one in found if one.outcome not in UNFINISHED and not one.problem]
        if ended:
            write = self._ledger.write()
            for one in ended:
                lists.sort(write, one.run, one.place)
            self._ledger.apply_anyway(write)
        self._passed += len(batch) - len(ended)
        return _BETWEEN_BATCHES
