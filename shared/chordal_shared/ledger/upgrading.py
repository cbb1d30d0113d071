"""Raises a ledger's format, which shuts out the versions that would misread what is written next.

Format 1 has only runs whose keys 0.1.0 can derive, so both versions may serve it. Format 2 has the same
keys and records, and may also have runs and schedules that this version made.
"""

from chordal_shared.errors import Unavailable
from chordal_shared.ledger.connection import Script
from chordal_shared.ledger.keys import FIRST_LEDGER_FORMAT, LEDGER_FORMAT
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.workers import live_workers
from chordal_shared.ledger.write import Rejected, Write

_UPGRADE = Script("upgrade")


class NotUpgraded(Rejected):
    """The ledger has an earlier format."""


def is_upgraded(ledger: Ledger) -> bool:
    return bool(ledger.connection.call("HGET", ledger.keys.fleet, "format") == LEDGER_FORMAT)


def require_upgraded(write: Write) -> None:
    write.require_same(write.keys.fleet, {"format": LEDGER_FORMAT}, NotUpgraded)


def upgrade(ledger: Ledger) -> None:
    """Raises the format. It refuses while an earlier worker is up, which could then record nothing."""
    workers = live_workers(ledger)
    if earlier := [worker.name for worker in workers if worker.ledger_format == FIRST_LEDGER_FORMAT]:
        others = f" and {len(earlier) - 1} more" if len(earlier) > 1 else ""
        raise Unavailable(
            f"worker {earlier[0]}{others} of Chordal 0.1.0 would send other idempotency keys for a run that "
            "this version starts. Stop or upgrade every such worker, and try again",
            code="CH-1067",
        )
    ledger.connection.run(_UPGRADE, (ledger.keys.fleet,))
    ledger.check_format(ledger.connection.call("HGET", ledger.keys.fleet, "format"), (LEDGER_FORMAT,))
