"""A store's record of how far each ledger has got, by which a restore from an older backup is noticed.

A mark is an empty file, `marks/FLEET.COUNT`. None is written twice, since some stores limit how often one
name may be. `marks/FLEET`, with the count inside, is a mark too.
"""

from contextlib import suppress

from chordal_shared.store.store import Missing, Store

_FOLDER = "marks"
_KEPT = 2
"""A listing that overlaps the writing of one mark still finds the one before."""


def marks_by_fleet(store: Store) -> dict[str, list[str]]:
    """The paths of the marks of each fleet that has used the store."""
    found: dict[str, list[str]] = {}
    for path in store.list(_FOLDER):
        if fleet_id := path.rpartition("/")[2].partition(".")[0]:
            found.setdefault(fleet_id, []).append(path)
    return found


def read_marks(store: Store, fleet_id: str) -> list[tuple[int, str]]:
    """The count and the path of each of a fleet's marks, the highest last."""
    marks = []
    for path in marks_by_fleet(store).get(fleet_id, ()):
        with suppress(Missing, ValueError):
            marks.append((int(path.rpartition("/")[2].partition(".")[2] or store.read(path)), path))
    return sorted(marks)


def add_mark(store: Store, fleet_id: str, count: int, earlier: list[tuple[int, str]]) -> None:
    """`earlier` is what `read_marks` gave."""
    if not earlier or count > earlier[-1][0]:
        store.write(f"{_FOLDER}/{fleet_id}.{count}", b"")
        for _, path in earlier[: 1 - _KEPT]:
            store.delete(path)
