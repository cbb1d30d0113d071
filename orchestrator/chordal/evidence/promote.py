"""Copies a verified output to where others will use it, and keeps a record of the attempt."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import unquote, urlsplit

import msgspec
from msgspec.structs import replace

from chordal.evidence.verify import Verification
from chordal.history.sealed.bundle import FileHasher, archive_path, chunks_of, decoded
from chordal.history.sealed.format import LINEAGE, LineageLine, Promotion
from chordal.history.sealed.view import BundleView
from chordal_shared import values
from chordal_shared.errors import ChordalError, NotFound, Refused
from chordal_shared.model.events import FactsEvent
from chordal_shared.model.facts import artifacts_written, own_facts
from chordal_shared.model.lifecycle import SUCCEEDED
from chordal_shared.model.records import RunResult, blob_digest
from chordal_shared.policy import Policy
from chordal_shared.settings import mask_url
from chordal_shared.store.folder import make_folder
from chordal_shared.store.store import Store

PROMOTIONS = "promotions"
DENIED = "CH-5007"
FAILED = "CH-5008"


class PromotionRequest(NamedTuple):
    output: str
    destination: str
    overwrite: bool
    raw: bool
    by: str
    time: float


def promotions_of(store: Store, namespace: str, run_id: str) -> list[Promotion]:
    return [
        decoded(path, store.read(path), Promotion) for path in store.list(records_folder(namespace, run_id))
    ]


def promote(view: BundleView, checked: Verification, policy: Policy, request: PromotionRequest) -> Promotion:
    """Copies the output, or refuses. The record is durable first, so a crash leaves it `started`."""
    store = view.bundle.store
    if store is None:
        raise Refused("a promotion is recorded in the store, and this fleet has none", code=DENIED)
    destination = _absolute(request.destination)
    denial = _denial(view, checked, policy, destination, store)
    if denial:
        digest, uri = view.manifest.outputs.get(request.output, ""), None
        decision = "denied", denial, "denied"
    else:
        digest, uri = _source(view, request.output)
        allowed = "lists no destinations" if policy.promotions is None else "allows the destination"
        decision = "allowed", f"the run succeeded, its evidence verifies, and the policy {allowed}", "started"
    record = Promotion(
        view.id, request.output, digest, mask_url(destination), *decision, request.by, request.time
    )
    path = (
        f"{records_folder(view.manifest.namespace, view.id)}/{request.time:.6f}-{secrets.token_hex(4)}.json"
    )
    store.write(path, msgspec.json.encode(record))
    if denial:
        raise Refused(f"output {request.output!r} of run {view.id!r} was not promoted: {denial}", code=DENIED)
    try:
        chunks = _artifact(uri, digest) if uri else iter([_content(view, request)])
        copied = _copy(chunks, destination, request.overwrite)
        record = replace(record, status="promoted", destination_digest=copied)
    except (ChordalError, OSError) as error:
        store.write(path, msgspec.json.encode(replace(record, status="failed", problem=str(error))))
        raise Refused(f"output {request.output!r} was not promoted: {error}", code=FAILED) from None
    store.write(path, msgspec.json.encode(record))
    return record


def records_folder(namespace: str, run_id: str) -> str:
    return f"{PROMOTIONS}/{Path(archive_path(namespace, run_id)).stem}"


def _absolute(location: str) -> str:
    """Resolves a path, so that neither `..` nor a link leads past the policy."""
    location = location.removeprefix("file://")
    return location if "://" in location else os.path.realpath(os.path.expanduser(location))


def _denial(
    view: BundleView, checked: Verification, policy: Policy, destination: str, store: Store
) -> str | None:
    if not checked.intact:
        return f"its evidence does not verify: {checked.problems[0].file} {checked.problems[0].message}"
    if view.manifest.outcome != "succeeded":
        return f"the run's outcome is {view.manifest.outcome}"
    if view.erased:
        return "the run's values were erased"
    if ".." in destination.split("/"):
        return "the destination has `..` in it"
    if destination.startswith(_absolute(store.url).rstrip("/") + "/"):
        return "the destination is inside the store"
    if policy.promotions is not None and not any(fnmatchcase(destination, one) for one in policy.promotions):
        return f"the policy does not allow the destination {mask_url(destination)}"
    return None


def _source(view: BundleView, output: str) -> tuple[str, str | None]:
    """Returns the output's digest, and for an artifact its URI."""
    if output in view.manifest.outputs:
        return view.manifest.outputs[output], None
    made = {
        (one["id"], one["digest"], str(one.get("uri")))
        for line in view.bundle.lines(LINEAGE, LineageLine)
        if line.state == SUCCEEDED
        for one in artifacts_written(line.artifacts)
    }
    versions = sorted((digest, uri) for name, digest, uri in made if name == output)
    if not versions:
        names = ", ".join(sorted({*view.manifest.outputs, *(name for name, _, _ in made)})) or "none"
        raise NotFound(f"run {view.id!r} has no output or artifact {output!r}; it has: {names}")
    return versions[0] if len(versions) == 1 else _last_written(view, output)


def _last_written(view: BundleView, output: str) -> tuple[str, str]:
    facts = (own_facts(event) for event in view.events() if event.event == FactsEvent.NAME)
    made = [one for own in facts for one in artifacts_written(own.artifacts) if one["id"] == output]
    return made[-1]["digest"], made[-1]["uri"]


def _content(view: BundleView, request: PromotionRequest) -> bytes:
    stored = (view.result() or RunResult("")).outputs[request.output]
    graph = view.sparse_program.plan.graphs[0]
    sink, name = graph.outputs[request.output]
    kind = next(port.type for port in graph.nodes[sink].inputs if port.name == name)
    if not request.raw:
        return view.blob(digest) if (digest := blob_digest(stored)) else bytes(stored)
    value = values.from_json(view.value(stored), kind if kind == "binary" else None)
    if not isinstance(value, str | bytes):
        raise Refused(f"only text or binary can be written raw, and it is {values.describe(value)}")
    return value.encode() if isinstance(value, str) else value


def _artifact(uri: str, digest: str) -> Iterator[bytes]:
    location, name = _split(unquote(urlsplit(uri).path) if uri.startswith("file:") else uri)
    hashed = hashlib.new(digest.partition(":")[0])
    for chunk in _chunks(location, name):
        hashed.update(chunk)
        yield chunk
    if (found := f"{hashed.name}:{hashed.hexdigest()}") != digest:
        raise Refused(f"{mask_url(uri)} has changed since the run: its digest is {found}, not {digest}")


def _chunks(location: Store, name: str) -> Iterator[bytes]:
    with location.open_read(name) as file:
        yield from chunks_of(file)


def _split(url: str) -> tuple[Store, str]:
    folder, slash, name = url.rpartition("/")
    return Store(folder or slash or "."), name


def _copy(chunks: Iterator[bytes], destination: str, overwrite: bool) -> str:
    """Returns the digest of what the destination then holds. Repeating a promotion is harmless."""
    location, name = _split(destination)
    is_local = "://" not in destination
    if is_local and os.path.isdir(destination):
        raise Refused(f"{destination} is a folder; name the file")
    if not overwrite and location.exists(name):
        wanted = FileHasher(chunks)
    else:
        wanted = FileHasher()
        if is_local:
            make_folder(Path(destination).parent)
        with location.open_write(name, replace=overwrite) as file:
            if is_local:
                _share_as_its_folder_does(file, Path(destination))
            for chunk in chunks:
                wanted.add(chunk)
                file.write(chunk)
    if FileHasher(_chunks(location, name)).file != wanted.file:
        raise Refused(f"{mask_url(destination)} holds something else; to replace it, give --overwrite")
    return wanted.file.digest


def _share_as_its_folder_does(file: IO[bytes], path: Path) -> None:
    """Lets those who can read the folder read a new file. One that is replaced keeps its mode."""
    mode = path.stat().st_mode & 0o777 if path.exists() else path.parent.stat().st_mode & 0o644
    os.fchmod(file.fileno(), mode)
