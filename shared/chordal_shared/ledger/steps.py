"""What workers have said of their steps."""

from collections.abc import Sequence

import msgspec

from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write
from chordal_shared.model.requests import Traits


def describe(write: Write, step: str, traits: Traits) -> None:
    write.command("HSET", write.keys.traits, step, msgspec.json.encode(traits).decode())


def traits(ledger: Ledger, step: str) -> Traits | None:
    """What the worker that spoke last said of the step."""
    text = ledger.connection.call("HGET", ledger.keys.traits, step, may_be_lost=True)
    return None if text is None else msgspec.json.decode(text, type=Traits)


def note_code(write: Write, step: str, code_digest: str) -> None:
    write.command("SADD", write.keys.code, f"{code_digest} {step}")


def known_code(ledger: Ledger, pairs: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """Those pairs of a step and a code digest that some worker has had."""
    members = [f"{code_digest} {step}" for step, code_digest in pairs]
    found = ledger.connection.call("SMISMEMBER", ledger.keys.code, *members) if members else []
    return [pair for pair, is_known in zip(pairs, found, strict=True) if is_known]
