"""Permits under fleet-wide limits: changing an allowance in a write, and reading who has it."""

from collections.abc import Iterator

import msgspec

from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Misjudged, Write
from chordal_shared.model.deferred import FLEET, AcceptPermit, GrantPermits
from chordal_shared.model.fields import holder_of
from chordal_shared.model.permits import Allowance, AllowanceChange

_BEYOND_ANY_LIMIT = 1e19
_PLACE_DIGITS = 26


def change(write: Write, run_id: str, allowance: str, wanted: AllowanceChange) -> None:
    """Applies the actions, and then grants permits to waiters while there is room."""
    keys = write.keys
    shared = write.key(keys.shared)
    most = min(wanted.most_held, _BEYOND_ANY_LIMIT), min(wanted.most_used, _BEYOND_ANY_LIMIT)
    takes = min(most) < _BEYOND_ANY_LIMIT
    if takes or wanted.must_be_unpaused:
        write.guards.append(("room", shared, allowance, takes, *most))
        write.rejections.append((Misjudged, allowance))
    if wanted.actions:
        places = shared, write.key(keys.permits), write.key(keys.timers), write.key(keys.run(run_id))
        tasks = GrantPermits(allowance).text(FLEET), AcceptPermit.name, write.lease_ms
        write.commands.append(("permits", *places, run_id, allowance, *tasks, wanted.actions))


def read_allowance(ledger: Ledger, allowance: str) -> Allowance:
    return msgspec.json.decode(ledger.fields(ledger.keys.shared, [allowance])[0] or "{}", type=Allowance)


def is_waiting(ledger: Ledger, permit: str) -> bool:
    """Whether the permit is on its allowance's waiting list."""
    text = ledger.fields(ledger.keys.shared, [permit])[0]
    return text is not None and "stage" not in msgspec.json.decode(text)


def waited_for(ledger: Ledger) -> Iterator[str]:
    """The allowances that have waiters. One comes once for each priority."""
    after = "[0"
    while found := ledger.connection.call("ZRANGEBYLEX", ledger.keys.permits, after, "(h", "LIMIT", 0, 1):
        prefix = found[0].partition("\n")[0][:-_PLACE_DIGITS]
        yield prefix[1:]
        after = f"[{prefix}:"


def holders(ledger: Ledger, allowance: str, most: int) -> list[tuple[str, str]]:
    """The run and the operation of some of those who have a permit."""
    span = f"[h{allowance}\n", f"(h{allowance}\x0b"
    while True:
        members = ledger.connection.call("ZRANGEBYLEX", ledger.keys.permits, *span, "LIMIT", 0, most)
        texts = ledger.fields(ledger.keys.shared, [member[1:] for member in members])
        if all(texts):
            return [holder_of(member[1:]) for member in members]
        # A worker of 0.1.0 gives a permit back without taking it out of the index.
        returned = [member for member, text in zip(members, texts, strict=True) if not text]
        ledger.connection.call("ZREM", ledger.keys.permits, *returned)
