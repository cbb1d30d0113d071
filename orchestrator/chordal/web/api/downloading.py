"""Lists a run's files, and gives them, its export and its items as downloads."""

import io
from collections.abc import Callable
from functools import partial
from typing import IO, Annotated, Any, Literal, TypedDict

from pydantic import Field

from chordal.client.evidence import bundle_of, exported_manifest
from chordal.evidence.export import write_export
from chordal.evidence.writer import archive_writer
from chordal.history.items import require_items
from chordal.history.spreadsheet import write_csv
from chordal.history.view import RunView
from chordal.web import run_files
from chordal.web.api.one_run import item_table
from chordal.web.api.shapes import Offset, OperationId, PageSize, page_of
from chordal.web.downloads import Download
from chordal.web.endpoints import ApiRequest, endpoint
from chordal.web.item_table import ItemQuery, Sort
from chordal.web.roles import Role
from chordal.web.run_files import RunFile
from chordal_shared.errors import NotFound
from chordal_shared.store.files import KEY_PATH, FileStore, file_path

FileSort = Literal["name", "-name", "size", "-size", "operation", "-operation"]
Indexes = Annotated[str, Field(pattern=r"^([0-9]{1,12}(,[0-9]{1,12})*)?$")]
_ZIP = "application/zip"


class FilePage(TypedDict):
    files: list[RunFile]
    next: int | None
    total: int


@endpoint("GET", "/runs/ID/files", Role.VIEWER)
def files(
    request: ApiRequest,
    operation: OperationId | None = None,
    search: str = "",
    use: str = "",
    sort: FileSort = "name",
    start: Offset = 0,
    limit: PageSize = 100,
) -> FilePage:
    """Lists a run's files, folders and artifacts, or the files that one operation took and made."""
    store, words = _file_store(request), search.casefold().split()
    found: list[RunFile] = (
        request.read(run_files.files_at, operation, store)
        if operation
        else request.read(run_files.files_of, store)
    )
    wanted = [
        file
        for file in found
        if use in ("", file.use) and all(word in f"{file.name} {file.operation}".casefold() for word in words)
    ]
    by: Callable[[RunFile], Any] = {
        "name": lambda file: (file.name.casefold(), file.operation),
        "size": lambda file: (file.size or 0, file.name, file.operation),
        "operation": lambda file: (file.operation, file.name),
    }[sort.removeprefix("-")]
    page = page_of("files", sorted(wanted, key=by, reverse=sort.startswith("-")), start, limit)
    return {"files": page["files"], "next": page["next"], "total": len(wanted)}


@endpoint("GET", "/runs/ID/file", Role.APPROVER)
def file(request: ApiRequest, name: str, digest: str, operation: str = "") -> Download:
    """Downloads one of those that is in the store. A folder comes as a zip archive."""
    store = _file_store(request)
    ref = request.read(run_files.stored_file, operation, digest, name, store)
    if store is None or ref is None:
        holder = f"{operation!r} of run {request.run_id!r}" if operation else f"run {request.run_id!r}"
        raise NotFound(f"{holder} has no file {name!r} with that digest in the store", code="CH-5056")
    if not store.store.exists(file_path(ref.digest)):
        raise NotFound(f"the {ref.kind} {name!r} is no longer in the store", code="CH-5056")
    if ref.folder:
        return Download(
            f"{name}.zip", partial(run_files.write_folder, ref, store.members(ref), store), None, _ZIP
        )
    return Download(name, partial(run_files.write_file, ref, store), ref.size)


@endpoint("GET", "/runs/ID/export", Role.OPERATOR)
def export(request: ApiRequest) -> Download:
    """Downloads an ended run's bundle, with its large values and stored files, as a zip archive."""
    bundle = bundle_of(request.client, request.run_id)
    manifest = exported_manifest(request.client, bundle)
    bundle.require_intact()

    def write(out: IO[bytes]) -> None:
        with archive_writer(out) as writer:
            write_export(bundle, manifest, writer)

    return Download(f"{request.run_id}.zip", write, None, _ZIP)


@endpoint("GET", "/runs/ID/items.csv", Role.VIEWER)
def items_csv(
    request: ApiRequest,
    loop: OperationId,
    search: str = "",
    state: str = "",
    sort: Sort = "index",
    indexes: Indexes = "",
) -> Download:
    """Downloads a loop's items as `chordal items --csv` prints them."""
    table, query = item_table(request, loop), ItemQuery(search, state, sort)
    chosen = set(map(int, indexes.split(","))) if indexes else None

    def check(view: RunView) -> None:
        table(view)
        require_items(view)

    def write(out: IO[bytes]) -> None:
        def rows(view: RunView) -> None:
            # It writes nothing until it has read every item, so the run may be sealed meanwhile.
            write_csv((record.as_shown() for record in table(view).records(query, chosen)), text)

        text = io.TextIOWrapper(out, encoding="utf-8", newline="")
        request.read(rows)
        text.detach()

    request.read(check)
    return Download(f"{request.run_id}-{loop}.csv", write, None, "text/csv; charset=utf-8")


def _file_store(request: ApiRequest) -> FileStore | None:
    """None if no file has ever been stored or named, so that looking does not make the store's key."""
    store = request.client.engine.store.open()
    return FileStore(store) if store and store.exists(KEY_PATH) else None
