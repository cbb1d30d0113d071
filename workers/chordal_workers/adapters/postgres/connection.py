"""Connecting, and putting PostgreSQL's errors in Chordal's terms."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from typing import Any

import psycopg

from chordal_shared.errors import EffectUnknown, StepError
from chordal_shared.steps.resources import ResolvedResource
from chordal_workers.adapters.errors import nothing_done
from chordal_workers.adapters.postgres.parameters import parameters_of

Connection = psycopg.Connection[tuple[Any, ...]]
_READ_ONLY = "25006"
_CLASSES = {
    "08": "unavailable",
    _READ_ONLY: "unavailable",  # A standby, as after a failover.
    "25P03": "timeout",
    "25P04": "timeout",
    "28": "unauthorized",
    "3D": "not_found",
    "40": "transient",
    "42501": "unauthorized",
    "53": "unavailable",
    "55006": "transient",
    "55P03": "transient",
    "57": "unavailable",
    "57014": "timeout",
    "58": "unavailable",
    "72": "transient",
    "XX": "internal",
}
# libpq gives no SQLSTATE for a connection that the server turns down.
_REFUSALS = (
    (
        "authentication failed|no password supplied|pg_hba.conf|permission denied|not permitted",
        "unauthorized",
    ),
    ('role ".*" does not exist', "unauthorized"),
    ('database ".*" does not exist', "not_found"),
)


@contextmanager
def connect(resource: ResolvedResource, *, read_only: bool = False) -> Iterator[Connection]:
    """Connects. What is not committed when the block ends never will be, so its errors did nothing."""
    parameters = parameters_of(resource)
    try:
        connection = psycopg.connect(
            **parameters, autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor
        )
        with closing(connection):
            yield connection
    except psycopg.Error as error:
        raise _nothing_done(error, read_only) from None


def begin(connection: Connection, mode: str, idle_timeout: timedelta) -> None:
    connection.execute(f"BEGIN {mode}".encode())
    # The server ends the transaction of a frozen worker, whose locks would keep a probe waiting.
    set_timeout(connection, "idle_in_transaction_session_timeout", idle_timeout)


def set_timeout(connection: Connection, name: str, timeout: timedelta) -> None:
    connection.execute("SELECT set_config($1, $2, true)", (name, f"{timeout.total_seconds() * 1000:.0f}"))


def commit(connection: Connection) -> None:
    connection.execute(
        "SELECT set_config('synchronous_commit', 'on', true) "
        "WHERE current_setting('synchronous_commit') = 'off'"
    )
    try:
        connection.execute("COMMIT")
    except psycopg.Error as error:
        state = error.sqlstate or ""
        # A deferred constraint or trigger, or a serialization failure. Anything else may follow a commit.
        if state.startswith(("22", "23", "P0")) or state in ("40001", "40P01"):
            raise
        raise EffectUnknown(f"COMMIT got no answer: {_message(error)}", error_class="unavailable") from None


def _nothing_done(error: psycopg.Error, read_only: bool) -> StepError:
    message = _message(error)
    if state := error.sqlstate:
        error_class = _CLASSES.get(state) or _CLASSES.get(state[:2], "invalid_input")
        if read_only and state == _READ_ONLY:
            error_class = "invalid_input"
    elif isinstance(error, psycopg.OperationalError):
        error_class = next((name for words, name in _REFUSALS if re.search(words, message)), "unavailable")
        if re.search("certificate|does not support SSL", message):
            message += ". Name the server's authority in the property caFile, or set sslmode in the URI"
    else:
        error_class = "invalid_input"
    return nothing_done(f"PostgreSQL: {message}", error_class)


def _message(error: psycopg.Error) -> str:
    text = error.diag.message_primary or " ".join(str(error).split())
    return f"{text} (SQLSTATE {error.sqlstate})" if error.sqlstate else text
