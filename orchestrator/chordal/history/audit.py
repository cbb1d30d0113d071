"""What operators did, across the fleet. No action is carried out without being recorded."""

from collections.abc import Iterator
from typing import Any

import msgspec

from chordal.rules.transaction import Transaction
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write

_KEPT = 100_000
_PAGE = 500
_ACTIONS = {
    "cancel": "cancel",
    "pause": "pause",
    "resume": "resume",
    "signal": "signal",
    "decision": "decide",
    "resolution": "resolve",
}


def record(write: Write, action: str, by: str, **detail: Any) -> None:
    entry = {"action": action, "by": by, **{name: value for name, value in detail.items() if value}}
    text = msgspec.json.encode(entry).decode()
    write.command("XADD", write.keys.actions, "MAXLEN", "~", _KEPT, "*", "action", text)


def record_actions(tx: Transaction, write: Write) -> None:
    """Copies them from the run's own log. Values stay there, and leave Redis with the run."""
    for operation, what, attempt, *details in tx.events:
        if what in _ACTIONS:
            detail: dict[str, Any] = dict(*details)
            detail.pop("outputs", None)
            record(write, _ACTIONS[what], run=tx.run.id, operation=operation, attempt=attempt, **detail)


def read_actions(ledger: Ledger, run_id: str | None = None) -> Iterator[dict[str, Any]]:
    """Newest first."""
    newest = "+"
    while entries := ledger.connection.call("XREVRANGE", ledger.keys.actions, newest, "-", "COUNT", _PAGE):
        for entry_id, (_, text) in entries:
            action = msgspec.json.decode(text)
            if run_id in (None, action.get("run")):
                yield {"time": int(entry_id.partition("-")[0]) / 1000, **action}
        newest = "(" + entries[-1][0]
