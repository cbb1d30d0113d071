"""Copies a verified output to where others will use it, and keeps a record of the attempt."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import msgspec
from msgspec.structs import replace

from chordal.evidence.file_lineage import FileLineage
from chordal.evidence.file_names import FileNamer, Layout
from chordal.evidence.publication import FolderPublication, Published, checked_chunks, chunks_at, publish_file
from chordal.evidence.stored_files import genuine_among
from chordal.evidence.verify import Verification
from chordal.history.sealed.bundle import archive_path, decoded
from chordal.history.sealed.format import LINEAGE, LineageLine, Promotion
from chordal.history.sealed.view import BundleView
from chordal_shared import values
from chordal_shared.errors import ChordalError, NotFound, Refused
from chordal_shared.files.reference import Member, as_ref, folder_ref, refs_in
from chordal_shared.model.events import FactsEvent
from chordal_shared.model.facts import artifacts_written, own_facts
from chordal_shared.model.lifecycle import SUCCEEDED
from chordal_shared.model.operation_id import is_in_loop, node_of
from chordal_shared.model.records import Operation, RunResult, blob_digest
from chordal_shared.policy import Policy
from chordal_shared.settings import mask_url
from chordal_shared.store.files import FileStore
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
    is_fit = checked.intact and view.manifest.outcome == "succeeded" and not view.erased
    layout = _files_of(view, request.output) if is_fit else None
    destination = _destination(request.destination, layout)
    denial = _denial(view, checked, policy, destination, store)
    inside = (
        os.path.join(destination, path) for path, _ in layout or () if path and not _is_one_file(layout)
    )
    if not denial and any(_is_in_store(path, store) for path in inside):
        denial = "one of its files would be inside the store"
    if denial:
        digest, uri = view.manifest.outputs.get(request.output, ""), None
        decision = "denied", denial, "denied"
    else:
        digest, uri = (_digest_of(layout), None) if layout else _source(view, request.output)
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
        if layout:
            done = _publish_files(layout, FileStore(store), destination, request)
        else:
            chunks = _artifact(uri, digest) if uri else iter([_content(view, request)])
            done = publish_file(chunks, destination, request.overwrite)
        record = replace(record, status="promoted", destination_digest=done.digest)
        record = replace(record, files=done.files, owns_folder=done.owns_folder)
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


def _destination(given: str, layout: Layout | None) -> str:
    """One file goes inside a destination that is a folder."""
    is_folder = given.endswith("/") or os.path.isdir(_absolute(given))
    if layout and _is_one_file(layout) and is_folder:
        return f"{_absolute(given).rstrip('/')}/{layout[0][1].name}"
    return _absolute(given).rstrip("/") or "/" if layout else _absolute(given)


def _is_in_store(path: str, store: Store) -> bool:
    return (path + "/").startswith(_absolute(store.url).rstrip("/") + "/")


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
    if _is_in_store(destination, store):
        return "the destination is inside the store"
    if policy.promotions is not None and not any(fnmatchcase(destination, one) for one in policy.promotions):
        return f"the policy does not allow the destination {mask_url(destination)}"
    return None


def _files_of(view: BundleView, name: str) -> Layout:
    """The files of an output, or else of a node. A value that is itself a file or a folder has no path."""
    outputs = (view.result() or RunResult("")).outputs
    value = view.value(outputs[name]) if name in outputs else _results_of(view, name)
    genuine = genuine_among(set(refs_in(value)), view.bundle.store)
    if (ref := as_ref(value)) and genuine:
        return [("", ref)]
    return FileNamer(view, genuine).layout(value)


def _results_of(view: BundleView, node: str) -> Any:
    """What a node gave, or for a loop or a node in one, what each item did."""
    graphs = view.sparse_program.plan.graphs
    found = next((graph.nodes[node] for graph in graphs if node in graph.nodes), None)
    if found is None or any(node in graph.artifacts for graph in graphs):
        return None
    if found.loop and view.sparse_program.root.nodes.get(node):
        return view.values((view.get(node, Operation) or Operation()).outputs) or _results_of(
            view, found.loop.body
        )
    made = [(name, op) for name, op in FileLineage(view).steps.items() if node_of(name) == node]
    results = [view.values(op.outputs) for _, op in made]
    if len(made) == 1 and not is_in_loop(made[0][0]) and len(results[0]) == 1:
        return next(iter(results[0].values()))
    return results


def _is_one_file(layout: Layout | None) -> bool:
    return bool(layout and not layout[0][0] and not layout[0][1].folder)


def _digest_of(layout: Layout) -> str:
    """That of the one file or folder, or else one over the paths and digests of all."""
    if not layout[0][0]:
        return layout[0][1].digest
    return folder_ref("", [Member(path, ref.digest, ref.size, ref.executable) for path, ref in layout]).digest


def _publish_files(
    layout: Layout, files: FileStore, destination: str, request: PromotionRequest
) -> Published:
    if _is_one_file(layout):
        ref = layout[0][1]
        return publish_file(checked_chunks(ref, files), destination, request.overwrite, ref.executable)
    records = (decoded(path, files.store.read(path), Promotion) for path in files.store.list(PROMOTIONS))
    earlier = {
        one.destination_digest or ""
        for one in records
        if one.owns_folder and (one.output, one.destination) == (request.output, mask_url(destination))
    }
    return FolderPublication(layout, files, destination).publish(request.overwrite, earlier)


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
    hashed = hashlib.new(digest.partition(":")[0])
    for chunk in chunks_at(unquote(urlsplit(uri).path) if uri.startswith("file:") else uri):
        hashed.update(chunk)
        yield chunk
    if (found := f"{hashed.name}:{hashed.hexdigest()}") != digest:
        raise Refused(f"{mask_url(uri)} has changed since the run: its digest is {found}, not {digest}")
