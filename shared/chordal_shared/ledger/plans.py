"""Compressed plans and their documents, each kept for as long as a run or a schedule uses it."""

from typing import Literal

from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import PlanGone, Rejected, Write


def read(ledger: Ledger, plan: str, part: Literal["plan", "documents"] = "plan") -> bytes:
    """The compressed bytes. Raises `PlanGone`."""
    packed: bytes | None = ledger.connection.call("HGET", ledger.keys.plan(plan), part, binary=True)
    if packed is None:
        raise PlanGone(plan)
    return packed


def upload(ledger: Ledger, plan: str, packed: bytes, documents: bytes) -> None:
    ledger.connection.call("HSET", ledger.keys.plan(plan), "plan", packed, "documents", documents)


def pin(write: Write, plan: str) -> None:
    """Counts one more user of the plan. The write raises `PlanGone` if it has not been uploaded."""
    write.require_field(write.keys.plan(plan), "plan", True, PlanGone)
    write.command("HINCRBY", write.keys.plan(plan), "runs", 1)


def unpin(ledger: Ledger, write: Write, plan: str, if_changed: type[Rejected]) -> None:
    """Counts one user fewer, and removes the plan with its last. Sealing does this for a run."""
    key = write.keys.plan(plan)
    users = ledger.connection.call("HGET", key, "runs") or ""
    write.require_same(key, {"runs": users}, if_changed)
    if int(users or 0) > 1:
        write.command("HINCRBY", key, "runs", -1)
    else:
        write.command("UNLINK", key)
