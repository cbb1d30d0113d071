"""The sessions of people who have signed in to Flower. Every Flower of the fleet shares them."""

import msgspec

from chordal_shared.ledger.ledger import Ledger


class Session(msgspec.Struct, frozen=True):
    user: str
    proof: str
    """Ties the session to the secret that it was started with, and tells nothing of that secret."""


def put(ledger: Ledger, name: str, session: Session, seconds: int) -> None:
    ledger.connection.call("SET", ledger.keys.session(name), msgspec.json.encode(session), "EX", seconds)


def read(ledger: Ledger, name: str) -> Session | None:
    text = ledger.connection.call("GET", ledger.keys.session(name), may_be_lost=True)
    return msgspec.json.decode(text, type=Session) if text else None


def remove(ledger: Ledger, name: str) -> None:
    ledger.connection.call("DEL", ledger.keys.session(name))
