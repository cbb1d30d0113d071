"""`chordal.s3` and its probe. botocore is imported only when one of them runs."""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from chordal_shared.model.attempt import Contract
from chordal_shared.steps.context import Context
from chordal_shared.steps.verdicts import Absent, Indeterminate, ProbeResult
from chordal_workers.adapters import content
from chordal_workers.adapters.errors import bad_input
from chordal_workers.adapters.options import builtin_step, require_extra, split_uri
from chordal_workers.adapters.templates import fill_path

if TYPE_CHECKING:
    from chordal_workers.adapters.s3.objects import Put

_ETAG = re.compile(r'"?([\w.+/=-]+)"?', re.ASCII)


class S3Options(content.StoreOptions, kw_only=True):
    content_type: str | None = None
    timeout: timedelta = timedelta(seconds=60)
    settle: timedelta | None = None

    @property
    def contract(self) -> Contract:
        # The ledger is the fence: the probe says Absent only if no attempt has sent its PUT, or still can.
        patience = max(self.patience, self.settle or self.patience)
        return Contract(probe=True, fences=True, patience=patience.total_seconds())


@builtin_step("chordal.s3", S3Options, threaded=True)
def s3_step(ctx: Context, **inputs: Any) -> dict[str, Any]:
    options = S3Options.for_attempt(ctx, outputs=("uri", "etag", "digest", "size"))
    request = _request(ctx, options, inputs)
    ctx.note(target=request.uri)
    from chordal_workers.adapters.s3 import objects

    with objects.connect(ctx, options.resource_in(ctx), options.timeout.total_seconds()) as client:
        return objects.put(client, request, ctx.about_to_commit)


@s3_step.probe(fences=True)
def find_object(ctx: Context, **inputs: Any) -> ProbeResult:
    options = S3Options.read(ctx.config)
    request = _request(ctx, options, inputs)
    from chordal_workers.adapters.s3 import objects

    with objects.connect(ctx, options.resource_in(ctx), options.timeout.total_seconds()) as client:
        verdict = objects.look_up(client, request)
    if isinstance(verdict, Absent) and ctx.reached_commit:
        return Indeterminate(
            f"{request.uri} was about to be written and is not there; a reader may have taken it"
        )
    return verdict


@s3_step.target
def _target(ctx: Context, inputs: Mapping[str, Any]) -> str:
    return "s3://{}/{}".format(*_location(ctx, S3Options.read(ctx.config), inputs))


def _location(ctx: Context, options: S3Options, inputs: Mapping[str, Any]) -> tuple[str, str]:
    uri = split_uri(options.resource_in(ctx).uri, "s3")
    if uri.query or uri.fragment:
        raise bad_input(f"the resource's uri must be s3://BUCKET/PREFIX, not {uri.geturl()!r:.200}")
    path = fill_path(options.path, inputs)
    if "" in path.split("/"):
        raise bad_input(f"the path {path!r:.200} must name an object below the resource's uri")
    return uri.netloc, f"{uri.path.strip('/')}/{path}".lstrip("/")


def _request(ctx: Context, options: S3Options, inputs: Mapping[str, Any]) -> "Put":
    require_extra("botocore", "s3")
    from chordal_workers.adapters.s3.objects import Put

    data = options.data(inputs, "ifMatch")
    media_type = options.content_type or content.media_type(inputs["content"], is_base64=options.base64)
    bucket, name = _location(ctx, options, inputs)
    given = inputs.get("ifMatch")
    etag = _ETAG.fullmatch(given) if isinstance(given, str) else None
    if given is not None and etag is None:
        raise bad_input(f"the input 'ifMatch' must be one ETag, not {given!r:.200}")
    return Put(bucket, name, data, media_type, ctx.idempotency_key, etag[1] if etag else None)
