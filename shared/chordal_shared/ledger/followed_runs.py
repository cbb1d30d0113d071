"""In local mode, the run that each command follows. A command goes by the value of its `crew` setting."""

import msgspec

from chordal_shared.ledger.connection import pairs
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write


class FollowedRun(msgspec.Struct, frozen=True, kw_only=True):
    """The run that a command follows. It is kept until the run's end has been reported."""

    run: str = ""
    has_workers: bool = True
    """False if the command leaves the run to `chordal up`."""
    request: str | None = None
    """Digest of what was asked for. None if the user named the run, and so can name it again."""
    words: str | None = None
    """Digest of the arguments, which stay the same when a file that they name is edited."""


def by_command(ledger: Ledger) -> dict[str, FollowedRun]:
    flat = ledger.connection.call("HGETALL", ledger.keys.followed_runs)
    return {command: msgspec.json.decode(text, type=FollowedRun) for command, text in pairs(flat)}


def update(write: Write, command: str, followed: FollowedRun | None) -> None:
    """None removes the command's record."""
    text = msgspec.json.encode(followed).decode() if followed else ""
    write.set_fields(write.keys.followed_runs, {command: text})


def forget(ledger: Ledger, *commands: str) -> None:
    if commands:
        ledger.connection.call("HDEL", ledger.keys.followed_runs, *commands)
