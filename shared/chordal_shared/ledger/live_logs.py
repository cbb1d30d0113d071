"""The logs of attempts that have not reported: those that are running, and those that were killed."""

from collections.abc import Mapping

from chordal_shared.ledger.connection import Script, pairs
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write

_KEEP = Script("keep_logs")
_AT_ONCE = 50


def put(ledger: Ledger, texts: Mapping[tuple[str, str], bytes]) -> None:
    """Sets each log, by its run and a name of its own, or removes it if it is empty."""
    keys, entries = ledger.keys, list(texts.items())
    for first in range(0, len(entries), _AT_ONCE):
        some = entries[first : first + _AT_ONCE]
        touched = [key(run_id) for (run_id, _), _ in some for key in (keys.run, keys.live_logs)]
        ledger.connection.run(_KEEP, touched, *(part for (_, name), text in some for part in (name, text)))


def read(ledger: Ledger, run_id: str) -> list[str]:
    return [text for _, text in pairs(ledger.connection.call("HGETALL", ledger.keys.live_logs(run_id)))]


def remove_all(write: Write, run_id: str) -> None:
    write.command("DEL", write.keys.live_logs(run_id))
