"""Starts a run whose hash already holds what it inherits."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, islice
from typing import TYPE_CHECKING, TypeVar

import msgspec
from msgspec import Raw

from chordal.engine.documents import Prepared
from chordal.engine.engine import Engine
from chordal.engine.submission import already_submitted, create_run
from chordal.history.sealed.view import BundleView
from chordal.history.view import RunView
from chordal.rules.transaction import Transaction
from chordal_shared import identities
from chordal_shared.errors import ChordalError, Fault, Refused, Unavailable
from chordal_shared.ledger.write import PlanGone, Rejected, RunGone, Write
from chordal_shared.model.records import HEAD, Head, blob_digest

if TYPE_CHECKING:
    from chordal.client.client import Client
    from chordal.client.run import Run

T = TypeVar("T")
_FIELDS_AT_ONCE = 500
_KEPT_FOR = 600
_MARK = "@inherited"
"""Written first, so its presence shows that no batch has expired or been lost since."""


class _Expired(Rejected):
    """The staged fields are not all there."""


def read_values(run: "Run", reader: Callable[[RunView], T]) -> T:
    """Reads a run that something is to be built on. `chordal gc` may remove it between any two reads."""

    def checked(view: RunView) -> T:
        require_values(view)
        return reader(view)

    try:
        return run.read(checked)
    except ChordalError:
        run.read(require_values)
        raise


def require_values(view: RunView) -> None:
    """Without them, nobody can say what the run did."""
    erased = isinstance(view, BundleView) and view.manifest.erased is not None
    if erased or view.standing == "removed":
        fate = "its values were erased" if erased else "its evidence was removed"
        raise Refused(f"nothing can be built on run {view.id!r}: {fate} by `chordal gc`", code="CH-1040")


def prepared_from(engine: Engine, view: RunView) -> Prepared:
    """The plan that the run had."""
    try:
        documents = (
            view.documents() if isinstance(view, BundleView) else engine.plans.documents(view.head.plan)
        )
    except PlanGone:
        raise RunGone(view.id) from None
    return Prepared(view.program.plan, tuple(documents))


def id_after(earlier: str, label: str, given: str | None) -> str:
    return (
        f"{earlier[:160]}-{label}-{secrets.token_hex(3)}" if given is None else identities.check_run_id(given)
    )


def already_started(client: "Client", run_id: str, identity: str, kind: str, source: str) -> bool:
    """Asking again with the same id gives the same run. Raises `Refused` if the id is some other run's."""
    if not already_submitted(client.engine, run_id, identity):
        return False
    lineage = client.run(run_id).read(lambda view: view.head.lineage)
    if lineage is None or (lineage.kind, lineage.source) != (kind, source):
        raise Refused(f"run {run_id!r} already exists, and is not a {kind} of {source!r}", code="CH-1007")
    return True


def copy_values(engine: Engine, view: RunView, run_id: str, outputs: Iterable[dict[str, Raw] | None]) -> None:
    """The new run gets its own hold on large values, so that it outlives the run that made them."""
    digests = {blob_digest(stored) for ports in outputs if ports for stored in ports.values()}
    try:
        for digest in filter(None, digests):
            engine.blobs.put(run_id, view.blob(digest))
    except Fault as fault:
        raise Unavailable(fault.failure.message, code=fault.failure.code) from None


def start_run(
    client: "Client",
    run_id: str,
    prepared: Prepared,
    inputs: dict[str, bytes],
    head: Head,
    fields: Mapping[str, object],
    first: Callable[[Transaction], None],
) -> None:
    """The fields are loaded in batches under another key, which one write turns into the run."""
    engine = client.engine
    link, keys = engine.ledger.connection, engine.ledger.keys
    texts = {field: msgspec.json.encode(value) for field, value in fields.items()}
    client.admission.check(prepared, 2 * sum(map(len, chain(texts.values(), inputs.values()))))
    staged, pairs = keys.staged(secrets.token_hex(8)), iter(texts.items())

    def rule(tx: Transaction, write: Write) -> None:
        tx.read_field(
            HEAD, Head
        )  # Read as absent, so that a stale write is not taken for a run that has gone.
        write.require_same(staged, {_MARK: "1"}, _Expired)
        write.command("RENAME", staged, keys.run(run_id))
        write.command("PERSIST", keys.run(run_id))
        first(tx)

    try:
        link.batch([("HSET", staged, _MARK, 1), ("EXPIRE", staged, _KEPT_FOR)])
        while batch := list(chain.from_iterable(islice(pairs, _FIELDS_AT_ONCE))):
            link.batch([("HSET", staged, *batch), ("EXPIRE", staged, _KEPT_FOR)])
        create_run(engine, run_id, prepared, inputs, head, rule)
    except _Expired:
        raise Unavailable(f"loading what run {run_id!r} inherits was interrupted; try again") from None
    except Refused:
        if not link.call("HEXISTS", keys.run(run_id), HEAD):
            link.call("UNLINK", keys.blobs(run_id))
        raise
    finally:
        link.call("UNLINK", staged)
