"""The audit trail: what operators did, across the fleet. An action and its record share one write."""

from collections.abc import Iterator
from typing import Any

import msgspec

from chordal.rules.transaction import Transaction
from chordal_shared.ledger import streams
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write
from chordal_shared.model.events import Event

_ACTIONS = {
    "cancel": "cancel",
    "pause": "pause",
    "resume": "resume",
    "budget": "budget",
    "signal": "signal",
    "decision": "decide",
    "resolution": "resolve",
}


def record(write: Write, action: str, by: str, **detail: Any) -> None:
    entry = {"action": action, "by": by, **{name: value for name, value in detail.items() if value}}
    streams.add_action(write, msgspec.json.encode(entry).decode())


def record_actions(tx: Transaction, write: Write) -> None:
    """Copies a transaction's actions from the run's own log. Values stay there, and leave Redis with it."""
    for operation, name, attempt, *events in tx.events:
        if name in _ACTIONS and isinstance(event := events[0], Event):
            detail = msgspec.structs.asdict(event)
            detail.pop("outputs", None)
            record(write, _ACTIONS[name], run=tx.run.id, operation=operation, attempt=attempt, **detail)


def read_actions(ledger: Ledger, run_id: str | None = None) -> Iterator[dict[str, Any]]:
    """Yields the actions on one run or on all, newest first."""
    for time, text in streams.actions(ledger):
        action = msgspec.json.decode(text)
        if run_id in (None, action.get("run")):
            yield {"time": time, **action}
