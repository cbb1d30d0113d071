"""Keeps one run's bad data from stopping work that is done for every run."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from chordal_shared.errors import ChordalError, Unavailable
from chordal_shared.ledger.write import Rejected
from chordal_shared.store.store import Corrupt, Missing

log = logging.getLogger("chordal.runs")

T = TypeVar("T")
R = TypeVar("R")


class Unreadable(ChordalError):
    """A run's records are not what Chordal wrote, or can read."""

    code = "CH-5075"
    exit_status = 1

    def __init__(self, run_id: str, why: str) -> None:
        super().__init__(f"run {run_id!r} cannot be read: {why}")
        self.run_id = run_id


@contextmanager
def reading_run(run_id: str) -> Iterator[None]:
    """Raises `Unreadable` in place of whatever error the run's data leads to."""
    try:
        yield
    except (ChordalError, Rejected, OSError):
        raise
    except Exception as error:
        raise Unreadable(run_id, f"{type(error).__name__}: {error!s:.300}") from error


def warn(problem: str) -> None:
    log.warning("%s", problem)


@contextmanager
def passing_over(run_id: str, report: Callable[[str], object] = warn) -> Iterator[None]:
    """Reports a problem that is this run's alone, and goes on. An outage is everyone's, and is raised."""
    try:
        with reading_run(run_id):
            yield
    except ChordalError as error:
        if isinstance(error, Unavailable) and not isinstance(error, Missing | Corrupt):
            raise
        report(error.message if isinstance(error, Unreadable) else f"run {run_id!r}: {error.message}")


def read_in_bulk(
    items: Sequence[T], read: Callable[[Sequence[T]], Iterable[R]], run_of: Callable[[T], str] = str
) -> Iterator[R | Unreadable]:
    """Yields what `read` gives for all the items at once, with an error for each that makes it fail."""
    try:
        with reading_run(run_of(items[0]) if items else ""):
            found: Iterable[R | Unreadable] = list(read(items))
    except Unreadable as error:
        halves = items[: len(items) // 2], items[len(items) // 2 :]
        found = [one for half in halves for one in read_in_bulk(half, read, run_of)] if halves[0] else [error]
    yield from found
