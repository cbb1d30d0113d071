"""Reads and writes a schedule. Each write holds only if the schedule is still as it was read."""

from typing import NamedTuple

import msgspec

from chordal.maintenance.schedules.model import Schedule
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Rejected, Write


class Changed(Rejected):
    """Somebody else has written the schedule, or its plan's count, since it was read."""


class Stored(NamedTuple):
    name: str
    text: str

    @classmethod
    def read(cls, ledger: Ledger, name: str) -> "Stored":
        return cls(name, ledger.connection.call("HGET", ledger.keys.schedules, name) or "")

    @property
    def schedule(self) -> Schedule | None:
        return msgspec.json.decode(self.text, type=Schedule) if self.text else None

    def replace(self, write: Write, new: Schedule | None, *, not_before: float = 0.0) -> None:
        keys = write.keys
        write.require_same(keys.schedules, {self.name: self.text}, Changed)
        write.set_fields(keys.schedules, {self.name: msgspec.json.encode(new).decode() if new else ""})
        if new is None or new.paused or new.next is None:
            write.command("ZREM", keys.schedules_due, self.name)
        else:
            write.command("ZADD", keys.schedules_due, int(max(new.next, not_before) * 1000), self.name)
