"""Values that are too large for a record, kept by digest beside their run."""

from collections.abc import Iterator

from chordal_shared.ledger.connection import Script
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.fields import HALT

_KEEP = Script("keep_blob")
_KEPT_WITHOUT_A_RUN = 3600


def get(ledger: Ledger, run_id: str, digest: str) -> bytes | None:
    text: bytes | None = ledger.connection.call("HGET", ledger.keys.blobs(run_id), digest, binary=True)
    return text


def put(ledger: Ledger, run_id: str, digest: str, text: bytes) -> None:
    """Keeps the value at once. It expires if the run does not exist within an hour."""
    keys = ledger.keys.blobs(run_id), ledger.keys.run(run_id)
    ledger.connection.run(_KEEP, keys, digest, text, HALT, _KEPT_WITHOUT_A_RUN)


def discard(ledger: Ledger, run_id: str) -> None:
    """Removes the values of a run that is not in Redis."""
    ledger.connection.call("UNLINK", ledger.keys.blobs(run_id))


def texts_of(ledger: Ledger, run_id: str) -> Iterator[bytes]:
    return (text for _, text in ledger.connection.scan_hash(ledger.keys.blobs(run_id)))


def texts_outside_runs(ledger: Ledger) -> Iterator[bytes]:
    """Every record that may name a blob and is in no run's hash: staged ones, shared ones and conflicts."""
    connection, keys = ledger.connection, ledger.keys
    for key in (*map(bytes.decode, connection.scan_keys(keys.staged("*"))), keys.shared, keys.conflicts):
        yield from (text for _, text in connection.scan_hash(key))
