"""One row for each idempotency key: the effect's receipt, and the fence below which it is barred.

Attempts and probes both start by locking the row. A plain SELECT would not do, as it cannot see a
transaction that is still open.
"""

from typing import NamedTuple

from psycopg import sql

from chordal_workers.adapters.postgres.connection import Connection

_FIND = """
SELECT nspname, relname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
WHERE pg_class.oid = to_regclass($1)
"""
_CREATE = sql.SQL("""
CREATE TABLE IF NOT EXISTS {} (
    key text PRIMARY KEY,
    barred bigint NOT NULL,
    digest text,
    outputs text,
    created_at timestamptz NOT NULL DEFAULT now()
)
""")
_LOCK = sql.SQL("""
INSERT INTO {} AS receipt (key, barred) VALUES ($1, $2)
ON CONFLICT (key) DO UPDATE SET barred = greatest(receipt.barred, excluded.barred)
RETURNING barred, digest, outputs
""")
_RECORD = sql.SQL("UPDATE {} SET digest = $2, outputs = $3 WHERE key = $1")


class Receipt(NamedTuple):
    """One key's row. `digest` and `outputs` are None until the effect commits."""

    barred: int
    digest: str | None
    outputs: str | None


class Receipts:
    """The table of receipts, which is created if it is missing. Make this outside a transaction."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        table = sql.Identifier(*name.split("."))
        while not (found := connection.execute(_FIND, (table.as_string(),)).fetchone()):
            with connection.transaction():
                # IF NOT EXISTS alone fails when two workers race.
                connection.execute("SELECT pg_advisory_xact_lock(hashtext($1))", (name,))
                connection.execute(_CREATE.format(table))
        # With its schema, since the user's statements may change the search path.
        self._table = sql.Identifier(*found)

    def lock(self, key: str, *, bar: int = -1) -> Receipt:
        (row,) = self._connection.execute(_LOCK.format(self._table), (key, bar)).fetchall()
        return Receipt(*row)

    def record(self, key: str, digest: str, outputs: str) -> bool:
        return self._connection.execute(_RECORD.format(self._table), (key, digest, outputs)).rowcount == 1
