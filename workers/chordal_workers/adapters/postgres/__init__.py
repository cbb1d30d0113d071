"""PostgreSQL transactions that take effect exactly once."""

from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from chordal_shared.steps.context import Context
from chordal_workers.adapters.calls import CallResult, OptionValue, ResultField, as_config
from chordal_workers.adapters.postgres.step import postgres_step

__all__ = ["Result", "execute", "postgres_step"]


class Result(CallResult):
    """What the last statement gave."""

    rows = ResultField[list[dict[str, Any]]]()
    row_count = ResultField[int]()


def execute(
    ctx: Context,
    name: str,
    sql: str,
    values: Mapping[str, Any] | None = None,
    *,
    resource: str | None = None,
    read_only: bool | None = None,
    **more: OptionValue,
) -> Result:
    """Run statements in one transaction, as the step's call `name`. `values` binds each `:parameter`."""
    inputs = {parameter: _as_input(value) for parameter, value in (values or {}).items()}
    config = as_config(sql=sql + "\n", resource=resource, read_only=read_only, **more)
    return Result(ctx.call(postgres_step, name, inputs, config))


def _as_input(value: Any) -> Any:
    """What JSON lacks travels as the text that PostgreSQL reads it from."""
    if isinstance(value, bytes):
        return "\\x" + value.hex()
    return str(value) if isinstance(value, date | time | Decimal | UUID) else value
