"""What workers have said of their steps."""

import msgspec

from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write
from chordal_shared.model.requests import Traits


def describe(write: Write, step: str, traits: Traits) -> None:
    write.command("HSET", write.keys.traits, step, msgspec.json.encode(traits).decode())


def traits(ledger: Ledger, step: str) -> Traits | None:
    """What the worker that spoke last said of the step."""
    text = ledger.connection.call("HGET", ledger.keys.traits, step)
    return None if text is None else msgspec.json.decode(text, type=Traits)
