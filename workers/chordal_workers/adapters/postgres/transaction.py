"""The user's statements and their receipt in one transaction, and the probe that fences it."""

import json
import math
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from typing import Any

import psycopg
from psycopg.types.json import Jsonb
from psycopg.types.string import TextLoader

from chordal_shared import identities, values
from chordal_shared.errors import EffectUnknown
from chordal_shared.steps.context import Context
from chordal_shared.steps.verdicts import Absent, Committed, Conflicting, Indeterminate, ProbeResult
from chordal_workers.adapters import content
from chordal_workers.adapters.errors import bad_input, nothing_done
from chordal_workers.adapters.options import wants
from chordal_workers.adapters.postgres.connection import Connection, begin, commit, connect, set_timeout
from chordal_workers.adapters.postgres.options import PostgresOptions
from chordal_workers.adapters.postgres.receipts import Receipts
from chordal_workers.adapters.postgres.statements import Statement

_OTHER_REQUEST = "this key has a receipt for other statements or values"
_CONVERTED = {"bool", "int2", "int4", "int8", "float4", "float8", "json", "jsonb", "timestamp", "timestamptz"}


class SqlRequest:
    """One operation's statements with their values."""

    def __init__(self, ctx: Context, options: PostgresOptions, inputs: Mapping[str, Any]) -> None:
        self._ctx, self._options, self._inputs = ctx, options, inputs
        self._resource = options.resource_in(ctx)
        self._isolation = f"ISOLATION LEVEL {options.isolation}" if options.isolation else ""

    def read(self, statements: list[Statement]) -> dict[str, Any]:
        with connect(self._ctx, self._resource, read_only=True) as connection:
            begin(connection, f"{self._isolation} READ ONLY", self._options.idle_timeout)
            return self._run(connection, statements)

    def write(self, statements: list[Statement]) -> dict[str, Any]:
        key, fence, digest = self._ctx.idempotency_key, self._ctx.fence, self._digest()
        with connect(self._ctx, self._resource) as connection:
            receipts = Receipts(connection, self._options.receipts)
            begin(connection, self._isolation, self._options.idle_timeout)
            receipt = receipts.lock(key)
            if receipt.outputs is not None:
                if receipt.digest != digest:
                    raise EffectUnknown(_OTHER_REQUEST, error_class="invalid_input")
                return dict(json.loads(receipt.outputs))
            if fence <= receipt.barred:
                raise nothing_done(f"a probe has barred fence {fence} (up to {receipt.barred})", "transient")
            outputs = self._run(connection, statements)
            if not receipts.record(key, digest, json.dumps(outputs)):
                raise bad_input(f"the statements removed their own receipt from {self._options.receipts}")
            commit(connection)
            return outputs

    def probe(self) -> ProbeResult:
        with connect(self._ctx, self._resource) as connection:
            receipts = Receipts(connection, self._options.receipts)
            begin(connection, "ISOLATION LEVEL READ COMMITTED", self._options.idle_timeout)
            set_timeout(connection, "lock_timeout", self._options.lock_timeout)
            try:
                receipt = receipts.lock(self._ctx.idempotency_key, bar=self._ctx.fence)
            except psycopg.errors.LockNotAvailable:
                return Indeterminate("an attempt's transaction is still open")
            commit(connection)
        if receipt.outputs is None:
            return Absent(f"no receipt, and fences up to {receipt.barred} are barred")
        if receipt.digest != self._digest():
            return Conflicting(_OTHER_REQUEST)
        return Committed(json.loads(receipt.outputs))

    def _run(self, connection: Connection, statements: list[Statement]) -> dict[str, Any]:
        _load_as_json(connection)
        cursor, types = connection.cursor(), self._ctx.outputs
        for text, names in statements:
            # In a pipeline the server takes one statement at a time, so no COMMIT can hide behind another.
            with connection.pipeline():
                cursor.execute(text.encode(), [_parameter(self._inputs[name]) for name in names])
        outputs: dict[str, Any] = {"rowCount": max(cursor.rowcount, 0)}
        if wants(self._ctx, "rows"):
            outputs["rows"] = _fetch(cursor, self._options.max_rows)
        try:  # While it can still be rolled back.
            return {name: values.to_json(each, types.get(name), place=name) for name, each in outputs.items()}
        except values.BadValue as error:
            raise bad_input(str(error)) from None

    def _digest(self) -> str:
        return identities.digest(content.to_json([self._options.sql, self._inputs]))


def _parameter(value: Any) -> Any:
    return Jsonb(value, content.to_json) if isinstance(value, dict | list) else value


def _load_as_json(connection: Connection) -> None:
    """A type that JSON lacks, such as numeric, stays in PostgreSQL's own text."""
    for info in psycopg.adapters.types:
        if info.name not in _CONVERTED:
            connection.adapters.register_loader(info.oid, TextLoader)


def _fetch(cursor: psycopg.Cursor[tuple[Any, ...]], max_rows: int) -> list[dict[str, Any]]:
    """The result as JSON values, with no digit lost."""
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
