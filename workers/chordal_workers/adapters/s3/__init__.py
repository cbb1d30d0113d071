"""Conditional writes to S3 and to stores that are compatible with it."""

from collections.abc import Mapping
from typing import Any

from chordal_shared.steps.context import Context
from chordal_workers.adapters.calls import CallResult, OptionValue, ResultField, as_config, as_input
from chordal_workers.adapters.s3.step import s3_step

__all__ = ["Stored", "put", "s3_step"]


class Stored(CallResult):
    uri = ResultField[str]()
    etag = ResultField[str]()
    digest = ResultField[str]()
    size = ResultField[int]()


def put(
    ctx: Context,
    name: str,
    path: str,
    content: Any,
    *,
    values: Mapping[str, Any] | None = None,
    if_match: str | None = None,
    resource: str | None = None,
    **more: OptionValue,
) -> Stored:
    """Create an object, or replace the one whose ETag is `if_match`, as the step's call `name`."""
    content, is_base64 = as_input(content)
    inputs = {**(values or {}), "content": content, "ifMatch": if_match}
    config = as_config(path=path, resource=resource, base64=is_base64, **more)
    return Stored(ctx.call(s3_step, name, inputs, config))
