"""HTTP requests that carry an idempotency key."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from chordal_shared.steps.context import Context
from chordal_workers.adapters.calls import CallResult, OptionValue, ResultField, as_config, as_input
from chordal_workers.adapters.http.options import Method
from chordal_workers.adapters.http.step import http_step

__all__ = ["Response", "http_step", "request"]


class Response(CallResult):
    status = ResultField[int]()
    headers = ResultField[dict[str, str]]()
    body = ResultField[Any]("its reply's body was too large, cut off or malformed, or ")


def request(
    ctx: Context,
    name: str,
    method: Method,
    path: str = "",
    *,
    values: Mapping[str, Any] | None = None,
    query: Mapping[str, Any] | None = None,
    headers: Mapping[str, str] | None = None,
    body: Any = None,
    resource: str | None = None,
    dedup_window: float | timedelta | None = None,
    lookup: str | None = None,
    settle: float | timedelta | None = None,
    **more: OptionValue,
) -> Response:
    """Send a request as the step's call `name`. `values` fills `{placeholders}` in `path` and `lookup`."""
    body, is_base64 = as_input(body)
    parts = {"query": query, "headers": headers, "body": body}
    inputs = {**(values or {}), **{part: value for part, value in parts.items() if value is not None}}
    tracking = {"dedup_window": dedup_window, "lookup": lookup, "settle": settle}
    config = as_config(method=method, path=path, resource=resource, base64=is_base64, **tracking, **more)
    return Response(ctx.call(http_step, name, inputs, config))
