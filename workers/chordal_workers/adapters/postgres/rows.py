"""A result as JSON values, with no digit lost."""

import math
from datetime import date
from decimal import Decimal
from typing import Any

import psycopg
from psycopg.types.string import TextLoader

from chordal_workers.adapters.errors import bad_input
from chordal_workers.adapters.postgres.connection import Connection

_CONVERTED = {"bool", "int2", "int4", "int8", "float4", "float8", "json", "jsonb", "timestamp", "timestamptz"}


def load_as_json(connection: Connection) -> None:
    """A type that JSON lacks, such as numeric, stays in PostgreSQL's own text."""
    for info in psycopg.adapters.types:
        if info.name not in _CONVERTED:
            connection.adapters.register_loader(info.oid, TextLoader)


def fetch(cursor: psycopg.Cursor[tuple[Any, ...]], max_rows: int) -> list[dict[str, Any]]:
    if cursor.description is None:
        return []
    names = [column.name for column in cursor.description]
    if len(set(names)) < len(names):
        raise bad_input(f"the result has two columns of one name, in {names}; rename one with AS")
    if cursor.rowcount > max_rows:
        raise bad_input(f"the result has {cursor.rowcount} rows, and maxRows is {max_rows}")
    return [dict(zip(names, map(_plain, row), strict=True)) for row in cursor]


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(Decimal(value))
    return value.isoformat() if isinstance(value, date) else value
