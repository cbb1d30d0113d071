"""A resource as libpq's connection parameters. A server on another host must prove who it is."""

import ipaddress
import os
import ssl
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from chordal_shared.steps.resources import ResolvedResource
from chordal_workers.adapters.errors import bad_input
from chordal_workers.adapters.options import split_uri

_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 30,
    "tcp_user_timeout": 60_000,
    "fallback_application_name": "chordal",
}


def parameters_of(resource: ResolvedResource) -> dict[str, Any]:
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
