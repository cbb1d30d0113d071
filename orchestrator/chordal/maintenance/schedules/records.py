"""Reads and writes a schedule. Each write holds only if the schedule is still as it was read."""

from typing import NamedTuple

import msgspec

from chordal.maintenance.schedules.model import Schedule
from chordal_shared.ledger import schedules
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write


class StoredSchedule(NamedTuple):
    name: str
    text: str

    @classmethod
    def read(cls, ledger: Ledger, name: str) -> "StoredSchedule":
        return cls(name, schedules.read(ledger, name))

    @property
    def schedule(self) -> Schedule | None:
        return msgspec.json.decode(self.text, type=Schedule) if self.text else None

    def replace(self, write: Write, new: Schedule | None, *, not_before: float = 0.0) -> None:
        due = None if new is None or new.paused or new.next is None else max(new.next, not_before)
        schedules.replace(write, self.name, self.text, msgspec.json.encode(new).decode() if new else "", due)
