"""Connects to a resource, and puts PostgreSQL's errors in Chordal's terms."""

import ipaddress
import os
import random
import re
import socket
import ssl
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from chordal_shared.errors import EffectUnknown, StepError
from chordal_shared.steps.context import Context
from chordal_shared.steps.resources import ResolvedResource
from chordal_workers.adapters.errors import bad_input, nothing_done
from chordal_workers.adapters.options import split_uri
from chordal_workers.adapters.pool import Pool, key_of, most_connections

Connection = psycopg.Connection[tuple[Any, ...]]
_READ_ONLY = "25006"
# By SQLSTATE, or by its first two characters. A server that is read-only is a standby, as after a failover.
_CLASSES = {
    **dict.fromkeys(("08", "53", "57", "58", _READ_ONLY), "unavailable"),
    **dict.fromkeys(("25P03", "25P04", "57014"), "timeout"),
    **dict.fromkeys(("28", "42501"), "unauthorized"),
    **dict.fromkeys(("40", "55006", "55P03", "72"), "transient"),
    "3D": "not_found",
    "XX": "internal",
}
# libpq gives no SQLSTATE for a connection that the server turns down.
_REFUSALS = (
    ("authentication failed|no password supplied|pg_hba.conf", "unauthorized"),
    ('permission denied|not permitted|role ".*" does not exist', "unauthorized"),
    ('database ".*" does not exist', "not_found"),
)
_NO_ROOM = re.compile("too many clients|too many connections|connection slots are reserved")
_MOST_CONNECTIONS = 10
_IDLE_SECONDS = 4.0
_LIFETIME = 10.0
"""Short, so that a process that has found the server full gets its turn."""
_WAIT_FOR_ROOM = 3 * _LIFETIME
_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 30,
    "tcp_user_timeout": 60_000,
    "fallback_application_name": "chordal",
}


class _Session:
    def __init__(self, parameters: dict[str, Any]) -> None:
        self.connection: Connection = psycopg.connect(
            **parameters, autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor
        )
        self._until = time.monotonic() + _LIFETIME

    def answers(self) -> bool:
        with suppress(psycopg.Error):
            return bool(self.connection.execute("SELECT 1"))
        return False

    def reset(self) -> bool:
        """Undoes all that an attempt's statements did to the session. False if it is not to be used again."""
        with suppress(psycopg.Error):
            if time.monotonic() < self._until:
                self.connection.rollback()
                return bool(self.connection.execute("DISCARD ALL"))
        return False

    def stop(self) -> None:
        self._until = 0.0
        own = socket.socket(fileno=os.dup(self.connection.fileno()))
        threading.Thread(target=self._cancel, args=(own,), daemon=True).start()

    def _cancel(self, own: socket.socket) -> None:
        with suppress(psycopg.Error):
            self.connection.cancel_safe(timeout=2)
        with own, suppress(OSError):
            own.shutdown(socket.SHUT_RDWR)


_pool = Pool[_Session](lambda session: session.connection.close(), _IDLE_SECONDS)


@contextmanager
def connect(ctx: Context, resource: ResolvedResource, *, read_only: bool = False) -> Iterator[Connection]:
    """Lends a connection. What is not committed when the block ends never will be, so errors did nothing."""
    key = key_of(resource)
    try:
        with _pool.turn(ctx, key, most_connections(resource, _MOST_CONNECTIONS)):
            session, is_reusable = _open(ctx, resource, key), False
            try:
                with ctx.stopped_by(session.stop):
                    yield session.connection
                is_reusable = session.reset()
            finally:
                if is_reusable:
                    _pool.give_back(key, session)
                else:
                    _pool.close(session)
    except psycopg.Error as error:
        raise _nothing_done(error, read_only) from None


def _open(ctx: Context, resource: ResolvedResource, key: Hashable) -> _Session:
    """If the server has no connection to spare, which a wide run may itself bring about, it waits for one."""
    until = time.monotonic() + _WAIT_FOR_ROOM
    while True:
        while session := _pool.take(key):
            if session.answers():
                return session
            _pool.close(session)
        try:
            return _Session(parameters_of(resource))
        except psycopg.OperationalError as error:
            if not _NO_ROOM.search(str(error)) or time.monotonic() > until or ctx.cancelled:
                raise
        time.sleep(random.uniform(0.1, 1.0))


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


def parameters_of(resource: ResolvedResource) -> dict[str, Any]:
    """A resource as libpq's connection parameters. A server on another host must prove who it is."""
    given = _given(resource)
    if ca_file := resource.properties.get("caFile"):
        given.setdefault("sslrootcert", ca_file)
    return {**_DEFAULTS, **given, **_verification(given), "client_encoding": "UTF8"}


def _verification(given: dict[str, Any]) -> dict[str, str]:
    """Asks for a verified certificate, since libpq's own default, `prefer`, takes any, or none."""
    mode = _setting(given, "sslmode") or (None if _is_on_this_host(given) else "verify-full")
    if mode != "verify-full":
        return {}
    if _setting(given, "sslrootcert") or os.path.exists(os.path.expanduser("~/.postgresql/root.crt")):
        return {"sslmode": mode}
    # The OpenSSL inside psycopg's wheels looks for `system` where it was built, so Python's is asked first.
    return {"sslmode": mode, "sslrootcert": ssl.get_default_verify_paths().cafile or "system"}


def _is_on_this_host(given: dict[str, Any]) -> bool:
    hosts = f"{_setting(given, 'host')},{_setting(given, 'hostaddr')}".split(",")
    if _setting(given, "service") and not given.get("host"):
        return False  # The service file may name any host.
    return all(map(_is_local, hosts))


def _is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() in ("", "localhost") or host.startswith(("/", "@"))


def _setting(given: dict[str, Any], name: str) -> str:
    return str(given.get(name) or os.environ.get(f"PG{name.upper()}", ""))


def _given(resource: ResolvedResource) -> dict[str, Any]:
    secret = resource.credential
    if secret and (resource.uri is None or secret.startswith(("postgresql://", "postgres://"))):
        return _parse(secret.strip(), f"the credential of resource {resource.id!r}")
    split_uri(resource.uri, "postgresql", "postgres", one_host=False)
    parameters = _parse(resource.uri or "", f"the uri of resource {resource.id!r}")
    return {**parameters, "password": secret} if secret else parameters


def _parse(text: str, place: str) -> dict[str, Any]:
    """Reads a connection string. Neither it nor libpq's error is quoted, as both may show the password."""
    problem = bad_input(
        f"{place} is not a connection string; in a URI, escape '@', '/' and '%' in the password"
    )
    try:
        parameters = conninfo_to_dict(text)
    except psycopg.Error:
        raise problem from None
    # An unescaped password spills into these, and they appear in errors.
    if any("@" in str(parameters.get(name)) for name in ("host", "port", "dbname")):
        raise problem
    return parameters
