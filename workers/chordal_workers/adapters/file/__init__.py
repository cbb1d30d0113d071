"""Files that appear whole, once, and never over someone else's."""

from collections.abc import Mapping
from typing import Any

from chordal_shared.steps.context import Context
from chordal_workers.adapters.calls import CallResult, OptionValue, ResultField, as_config, as_input
from chordal_workers.adapters.file.step import file_step

__all__ = ["Written", "file_step", "write"]


class Written(CallResult):
    path = ResultField[str]()
    digest = ResultField[str]()
    size = ResultField[int]()


def write(
    ctx: Context,
    name: str,
    path: str,
    content: Any,
    *,
    values: Mapping[str, Any] | None = None,
    resource: str | None = None,
    **more: OptionValue,
) -> Written:
    """Create a file, as the step's call `name`. `values` fills the `{placeholders}` of `path`."""
    content, is_base64 = as_input(content)
    config = as_config(path=path, resource=resource, base64=is_base64, **more)
    return Written(ctx.call(file_step, name, {**(values or {}), "content": content}, config))
