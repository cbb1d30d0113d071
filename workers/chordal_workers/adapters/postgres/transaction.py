"""The user's statements and their receipt in one transaction, and the probe that fences it."""

import json
from collections.abc import Mapping
from typing import Any

import psycopg
from psycopg.types.json import Jsonb

from chordal_shared import identities, values
from chordal_shared.errors import EffectUnknown
from chordal_shared.steps.context import Context
from chordal_shared.steps.verdicts import Absent, Committed, Conflicting, Indeterminate
from chordal_workers.adapters import content
from chordal_workers.adapters.options import wants
from chordal_workers.adapters.outcomes import bad_input, nothing_done
from chordal_workers.adapters.postgres import rows
from chordal_workers.adapters.postgres.connection import Connection, begin, commit, connect, set_timeout
from chordal_workers.adapters.postgres.options import PostgresOptions
from chordal_workers.adapters.postgres.receipts import Receipts
from chordal_workers.adapters.postgres.statements import Statement

_OTHER_REQUEST = "this key has a receipt for other statements or values"


def read(
    ctx: Context, options: PostgresOptions, statements: list[Statement], inputs: Mapping[str, Any]
) -> dict[str, Any]:
    with connect(options.resource_in(ctx), read_only=True) as connection:
        begin(connection, f"{_isolation(options)} READ ONLY", options.idle_timeout)
        return _run(ctx, connection, options, statements, inputs)


def write(
    ctx: Context, options: PostgresOptions, statements: list[Statement], inputs: Mapping[str, Any]
) -> dict[str, Any]:
    key, digest = ctx.idempotency_key, _digest(options, inputs)
    with connect(options.resource_in(ctx)) as connection:
        receipts = Receipts(connection, options.receipts)
        begin(connection, _isolation(options), options.idle_timeout)
        receipt = receipts.lock(key)
        if receipt.outputs is not None:
            if receipt.digest != digest:
                raise EffectUnknown(_OTHER_REQUEST, error_class="invalid_input")
            return dict(json.loads(receipt.outputs))
        if ctx.fence <= receipt.barred:
            raise nothing_done(f"a probe has barred fence {ctx.fence} (up to {receipt.barred})", "transient")
        outputs = _run(ctx, connection, options, statements, inputs)
        if not receipts.record(key, digest, json.dumps(outputs)):
            raise bad_input(f"the statements removed their own receipt from {options.receipts}")
        commit(connection)
        return outputs


def probe(
    ctx: Context, options: PostgresOptions, inputs: Mapping[str, Any]
) -> Committed | Absent | Conflicting | Indeterminate:
    with connect(options.resource_in(ctx)) as connection:
        receipts = Receipts(connection, options.receipts)
        begin(connection, "ISOLATION LEVEL READ COMMITTED", options.idle_timeout)
        set_timeout(connection, "lock_timeout", options.lock_timeout)
        try:
            receipt = receipts.lock(ctx.idempotency_key, bar=ctx.fence)
        except psycopg.errors.LockNotAvailable:
            return Indeterminate("an attempt's transaction is still open")
        commit(connection)
    if receipt.outputs is None:
        return Absent(f"no receipt, and fences up to {receipt.barred} are barred")
    if receipt.digest != _digest(options, inputs):
        return Conflicting(_OTHER_REQUEST)
    return Committed(json.loads(receipt.outputs))


def _run(
    ctx: Context,
    connection: Connection,
    options: PostgresOptions,
    statements: list[Statement],
    inputs: Mapping[str, Any],
) -> dict[str, Any]:
    rows.load_as_json(connection)
    cursor = connection.cursor()
    for statement in statements:
        # In a pipeline the server takes one statement at a time, so no COMMIT can hide behind another.
        with connection.pipeline():
            cursor.execute(statement.text.encode(), [_parameter(inputs[name]) for name in statement.names])
    outputs: dict[str, Any] = {"rowCount": max(cursor.rowcount, 0)}
    if wants(ctx, "rows"):
        outputs["rows"] = rows.fetch(cursor, options.max_rows)
    try:
        # While it can still be rolled back.
        return {
            name: values.to_json(value, ctx.outputs.get(name), place=name) for name, value in outputs.items()
        }
    except values.BadValue as error:
        raise bad_input(str(error)) from None


def _parameter(value: Any) -> Any:
    return Jsonb(value, content.to_json) if isinstance(value, dict | list) else value


def _isolation(options: PostgresOptions) -> str:
    return f"ISOLATION LEVEL {options.isolation}" if options.isolation else ""


def _digest(options: PostgresOptions, inputs: Mapping[str, Any]) -> str:
    return identities.digest(content.to_json([options.sql, inputs]))
