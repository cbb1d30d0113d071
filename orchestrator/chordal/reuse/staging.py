"""Starts a run whose hash already holds what it inherits."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from itertools import chain

import msgspec
from msgspec import Raw

from chordal.engine.admission import Admission
from chordal.engine.documents import Prepared
from chordal.engine.engine import Engine
from chordal.engine.submission import already_submitted, create_run
from chordal.history.runs import read_run
from chordal.history.view import RunView
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Fault, Refused, Unavailable
from chordal_shared.identities import check_run_id
from chordal_shared.ledger import blobs, runs
from chordal_shared.ledger.staging import StagingExpired, promote, staged
from chordal_shared.ledger.write import Write
from chordal_shared.model.fields import HEAD
from chordal_shared.model.records import Head, Lineage, blob_digest


def id_after(earlier: str, label: str, given: str | None) -> str:
    """The new run's id: the one given, or one made from the earlier run's."""
    return f"{earlier[:160]}-{label}-{secrets.token_hex(3)}" if given is None else check_run_id(given)


def already_started(engine: Engine, run_id: str, identity: str, asked: Lineage) -> bool:
    """Whether this very request has been made before. Raises `Refused` if the id is some other run's."""
    if not already_submitted(engine, run_id, identity):
        return False
    lineage = read_run(engine, run_id, lambda view: view.head.lineage)
    kind, source = asked.kind, asked.source
    if lineage is None or (lineage.kind, lineage.source) != (kind, source):
        raise Refused(f"run {run_id!r} already exists, and is not a {kind} of {source!r}", code="CH-1007")
    return True


def copy_values(engine: Engine, view: RunView, run_id: str, outputs: Iterable[dict[str, Raw] | None]) -> None:
    """Gives the new run its own hold on large values, so that it outlives the run that made them."""
    digests = {blob_digest(stored) for ports in outputs if ports for stored in ports.values()}
    try:
        for digest in filter(None, digests):
            engine.blobs.put(run_id, view.blob(digest))
    except Fault as fault:
        raise Unavailable(fault.failure.message, code=fault.failure.code) from None


def start_run(
    engine: Engine,
    admission: Admission,
    run_id: str,
    prepared: Prepared,
    inputs: dict[str, bytes],
    head: Head,
    fields: Mapping[str, object],
    first: Callable[[Transaction], None],
) -> None:
    """Loads the fields under another key, and turns that into the run in the write that applies `first`."""
    texts = {field: msgspec.json.encode(value) for field, value in fields.items()}
    admission.check(prepared, 2 * sum(map(len, chain(texts.values(), inputs.values()))))

    def rule(tx: Transaction, write: Write) -> None:
        # The head is read as absent, so that a stale write is not taken for a run that has gone.
        tx.read_field(HEAD, Head)
        promote(write, key, run_id)
        first(tx)

    try:
        with staged(engine.ledger, texts) as key:
            create_run(engine, run_id, prepared, inputs, head, rule)
    except StagingExpired:
        raise Unavailable(f"loading what run {run_id!r} inherits was interrupted; try again") from None
    except Refused:
        if not runs.exists(engine.ledger, run_id):
            blobs.discard(engine.ledger, run_id)
        raise
