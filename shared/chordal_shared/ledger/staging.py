"""The fields that a resume, fork or replay starts with. They may be too many for one write."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice

from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Rejected, Write
from chordal_shared.model.fields import INHERITED

_FIELDS_AT_ONCE = 500
_KEPT_FOR = 600


class StagingExpired(Rejected):
    """The staged fields are not all there."""


@contextmanager
def staged(ledger: Ledger, texts: Mapping[str, bytes]) -> Iterator[str]:
    """Loads the fields in batches under a temporary key, and yields what `promote` needs to find them."""
    key, rest = ledger.keys.staged(secrets.token_hex(8)), iter(texts.items())
    try:
        batch: list[str | bytes] = [INHERITED, "1"]
        while batch:
            ledger.connection.batch([("HSET", key, *batch), ("EXPIRE", key, _KEPT_FOR)])
            batch = list(chain.from_iterable(islice(rest, _FIELDS_AT_ONCE)))
        yield key
    finally:
        ledger.connection.call("UNLINK", key)


def promote(write: Write, staged: str, run_id: str) -> None:
    """Turns the staged fields into the run's hash."""
    write.require_same(staged, {INHERITED: "1"}, StagingExpired)
    write.command("RENAME", staged, write.keys.run(run_id))
    write.command("PERSIST", write.keys.run(run_id))
