"""The text of each schedule, and when a sweeper should next look at it."""

from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Rejected, Write


class ScheduleChanged(Rejected):
    """Somebody else has written the schedule, or its plan's count of users, since it was read."""


def read(ledger: Ledger, name: str) -> str:
    """Empty if there is no such schedule."""
    return ledger.connection.call("HGET", ledger.keys.schedules, name) or ""


def read_all(ledger: Ledger) -> dict[str, bytes]:
    return {name.decode(): text for name, text in ledger.connection.scan_hash(ledger.keys.schedules)}


def next_due(ledger: Ledger) -> float | None:
    return ledger.connection.first_time(ledger.keys.schedules_due)


def take_due(ledger: Ledger, most: int) -> list[str]:
    """The names of those that are due. Other sweepers pass them by for half a lease."""
    write = ledger.write()
    write.take_due(ledger.keys.schedules_due, most, ledger.settings.lease / 2)
    return ledger.apply_anyway(write).due


def replace(write: Write, name: str, old: str, new: str, due: float | None) -> None:
    """Sets the text if it is still `old`. An empty text stands for no schedule."""
    write.require_same(write.keys.schedules, {name: old}, ScheduleChanged)
    write.set_fields(write.keys.schedules, {name: new})
    if due is None:
        write.command("ZREM", write.keys.schedules_due, name)
    else:
        write.command("ZADD", write.keys.schedules_due, int(due * 1000), name)
