"""Builds a request from config, inputs and the key alone, so that every attempt sends the same bytes."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from chordal_workers.adapters import content
from chordal_workers.adapters.errors import bad_input
from chordal_workers.adapters.http.options import HttpOptions
from chordal_workers.adapters.http_client import HEADER_NAME, HEADER_VALUE, split_http_uri
from chordal_workers.adapters.options import refuse_unused
from chordal_workers.adapters.templates import as_text, fill, fill_path, placeholders

KEY = "idempotencyKey"
_FRAMING = {"connection", "content-length", "content-type", "host", "transfer-encoding"}
_SECRET = {"authorization", "cookie", "proxy-authorization"}
_PARTS = ("body", "query", "headers")
_escape = partial(quote, safe="")


class HttpRequest(NamedTuple):
    method: str
    url: str
    headers: dict[str, str]
    body: bytes | None = None

    def __str__(self) -> str:
        return f"{self.method} {self.url.partition('?')[0]}"


def build(options: HttpOptions, uri: str | None, inputs: Mapping[str, Any], key: str) -> HttpRequest:
    values = _with_key(options, inputs, key)
    query, body = _query_and_body(options, inputs)
    headers = _headers(options, values)
    if not options.reads:
        headers[options.key_header.lower()] = _as_sent(options, key)
    if options.key_field:
        body = {**_as_object("body", body), options.key_field: key}
    data = None
    if body is not None:
        headers["content-type"], data = _encode(options, body)
    return HttpRequest(options.method, url(uri, options.path, values, query), _checked(headers), data)


def build_lookups(
    options: HttpOptions, uri: str | None, inputs: Mapping[str, Any], key: str
) -> list[HttpRequest]:
    """The probe's requests: one for each spelling of the key, as some servers keep its quotes."""
    values = _with_key(options, inputs, key)
    headers = {**_headers(options, values), "accept": "application/json", "cache-control": "no-cache"}
    unconditional = _checked({name: value for name, value in headers.items() if not name.startswith("if-")})
    spellings = (key, _as_sent(options, key))
    urls = [url(uri, options.lookup or "", {**values, KEY: spelling}, {}) for spelling in spellings]
    return [HttpRequest("GET", address, unconditional) for address in dict.fromkeys(urls)]


def url(uri: str | None, template: str, values: Mapping[str, Any], query: Mapping[str, Any]) -> str:
    """The request's URL. The template goes after the uri's own path, so it cannot name another host."""
    base = split_http_uri(uri)
    if "://" in template.partition("?")[0] or "#" in template:
        raise bad_input(f"{template!r} must be a path below the resource's uri, with no fragment")
    path, _, search = template.partition("?")
    if path:
        base = base._replace(path=f"{base.path.rstrip('/')}/{fill_path(path, values, _escape).lstrip('/')}")
    queries = (base.query, fill(search, values, _escape), _form(query))
    return base._replace(query="&".join(filter(None, queries)), fragment="").geturl()


def _as_sent(options: HttpOptions, key: str) -> str:
    return f'"{key}"' if options.key_quoted else key


def _with_key(options: HttpOptions, inputs: Mapping[str, Any], key: str) -> dict[str, Any]:
    templates = (options.path, options.lookup or "", *options.header.values())
    if KEY in inputs and any(KEY in placeholders(template) for template in templates):
        raise bad_input(
            f"{{{KEY}}} stands for the operation's key, never for the input {KEY!r}; rename the input"
        )
    return {**inputs, KEY: key}


def _query_and_body(options: HttpOptions, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    """Inputs with no other place become the body's fields, or the query of a method that has no body."""
    placed = {name for text in (options.path, *options.header.values()) for name in placeholders(text)}
    loose = {name: value for name, value in inputs.items() if name not in placed and name not in _PARTS}
    query, body = _as_object("query", inputs.get("query")), inputs.get("body")
    if body is not None:
        refuse_unused(loose, placeholders(options.lookup or ""))
        if options.method in ("GET", "HEAD"):
            raise bad_input(f"a {options.method} request has no body; set config 'method'")
        return query, body
    if options.method in ("POST", "PUT", "PATCH"):
        return query, loose or None
    return {**loose, **query}, None


def _encode(options: HttpOptions, body: Any) -> tuple[str, bytes]:
    media_type = options.content_type or content.media_type(body, is_base64=options.base64)
    if media_type.startswith("application/x-www-form-urlencoded") and isinstance(body, dict):
        return media_type, _form(body).encode()
    return media_type, content.to_bytes("body", body, is_base64=options.base64)


def _form(fields: Mapping[str, Any]) -> str:
    """A flat form repeats a list's name. A nested one has brackets throughout, as in `items[0][price]`."""
    pairs = [
        (name, item)
        for name, value in sorted(fields.items())
        for item in (value if isinstance(value, list) else [value])
    ]
    if any(isinstance(item, dict | list) for _, item in pairs):
        pairs = [pair for name, value in sorted(fields.items()) for pair in _bracketed(name, value)]
    texts = [(name, as_text(name, item)) for name, item in pairs if item is not None]
    return urlencode(texts, quote_via=quote)


def _bracketed(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _bracketed(f"{name.removesuffix('[]')}[{index}]", item)
    elif isinstance(value, dict):
        for member, item in sorted(value.items()):
            if not member or "[" in member or "]" in member:
                raise bad_input(f"{name!r} has the member {member!r:.80}, which a form would read as another")
            yield from _bracketed(f"{name}[{member}]", item)
    else:
        yield name, value


def _headers(options: HttpOptions, values: Mapping[str, Any]) -> dict[str, str]:
    given = {name: fill(template, values) for name, template in options.header.items()} | {
        name: as_text(name, value) for name, value in _as_object("headers", values.get("headers")).items()
    }
    headers = {name.lower(): value.strip(" \t") for name, value in sorted(given.items())}
    for name in headers:
        if name in _SECRET:
            raise bad_input(
                f"the header {name!r} carries a secret, which only a resource's credential may do"
            )
        if name in _FRAMING or name == options.key_header.lower():
            raise bad_input(f"the header {name!r} is set by the adapter")
    return headers


def _checked(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not (HEADER_NAME.fullmatch(name) and HEADER_VALUE.fullmatch(value)):
            raise bad_input(f"the header {name!r:.80}: {value!r:.200} must be one line of ASCII")
    return headers


def _as_object(name: str, value: Any) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise bad_input(f"the input {name!r} must be an object, not {value!r:.200}")
    return value or {}
