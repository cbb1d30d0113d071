"""`chordal.file` and its probe."""

import errno
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from chordal_shared import identities
from chordal_shared.errors import StepError
from chordal_shared.steps.context import Context
from chordal_shared.steps.verdicts import Absent, Committed, Conflicting, Indeterminate, ProbeResult
from chordal_workers.adapters.content import StoreOptions
from chordal_workers.adapters.errors import bad_input, nothing_done
from chordal_workers.adapters.file.publication import RECEIPTS, Barred, NotCreated, Publication
from chordal_workers.adapters.options import builtin_step, split_uri
from chordal_workers.adapters.templates import fill_path

_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)
_CLASSES = {
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "unauthorized"),
    **dict.fromkeys((errno.ENAMETOOLONG, errno.ENOTDIR), "invalid_input"),
}


@builtin_step("chordal.file", StoreOptions)
def file_step(ctx: Context, **inputs: Any) -> dict[str, Any]:
    options = StoreOptions.for_attempt(ctx, outputs=("path", "digest", "size"))
    publication, data = _prepare(ctx, options, inputs)
    ctx.note(target=str(publication.target))
    try:
        publication.create(ctx.fence, data, ctx.about_to_commit)
    except Barred:
        raise nothing_done(f"a probe or a later attempt has barred fence {ctx.fence}", "transient") from None
    except NotCreated as refusal:
        raise _nothing_written(publication.target, refusal.error) from None
    return _outputs(publication, data)


@file_step.probe(fences=True)
def find_file(ctx: Context, **inputs: Any) -> ProbeResult:
    publication, data = _prepare(ctx, StoreOptions.read(ctx.config), inputs)
    if publication.bar(ctx.fence):
        return Committed(_outputs(publication, data))
    if os.path.lexists(publication.target):
        return Conflicting(f"{publication.target} exists, and this operation did not write it")
    if ctx.reached_commit:
        return Indeterminate(
            f"{publication.target} was about to be published and is not there; a reader may have taken it"
        )
    return Absent()


@file_step.target
def _target(ctx: Context, inputs: Mapping[str, Any]) -> str:
    return str(Path(*_location(ctx, StoreOptions.read(ctx.config), inputs)))


def _location(ctx: Context, options: StoreOptions, inputs: Mapping[str, Any]) -> tuple[Path, Path]:
    uri = split_uri(options.resource_in(ctx).uri, "file", one_host=False)
    if uri.netloc not in ("", "localhost") or not uri.path.startswith("/") or uri.query or uri.fragment:
        raise bad_input(f"the resource's uri must be file:///FOLDER, not {uri.geturl()!r:.200}")
    path = fill_path(options.path, inputs)
    if "" in path.split("/") or RECEIPTS in path.casefold().split("/"):
        raise bad_input(
            f"the path {path!r:.200} must name a file in the resource's folder, outside {RECEIPTS}"
        )
    return Path(unquote(uri.path)), Path(path)


def _prepare(ctx: Context, options: StoreOptions, inputs: Mapping[str, Any]) -> tuple[Publication, bytes]:
    data = options.data(inputs)
    root, relative = _location(ctx, options, inputs)
    # It is not made here: a volume that is not mounted must not look like an empty one.
    if not os.path.isdir(root):
        raise nothing_done(f"the resource's folder {root} does not exist on this worker", "not_found")
    if not Path(os.path.realpath((root / relative).parent)).is_relative_to(root.resolve()):
        raise bad_input(f"the path {str(relative)!r:.200} leaves the resource's folder through a link")
    return Publication(root / relative, ctx.idempotency_key), data


def _outputs(publication: Publication, data: bytes) -> dict[str, Any]:
    return {"path": str(publication.target), "digest": identities.digest(data), "size": len(data)}


def _nothing_written(target: Path, error: OSError) -> StepError:
    if isinstance(error, FileExistsError):
        return nothing_done(f"{target} exists, and this operation did not write it", "invalid_input")
    if error.filename2 and error.errno in _NO_LINKS:
        message = f"{target} was not written, as its file system makes no hard links: {error.strerror}"
        return nothing_done(message, "invalid_input")
    error_class = _CLASSES.get(error.errno or 0, "unavailable")
    return nothing_done(f"{target} was not written: {error.strerror}", error_class)
