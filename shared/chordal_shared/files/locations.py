"""Places as text: absolute paths and URLs."""

import os
import re

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_CREDENTIAL = re.compile(r"(?i)://[^/?#]*:[^/?#]*@|[?&][^=&]*(sig|signature|token|key|secret|password)=")


def is_url(place: str) -> bool:
    return _URL.match(place) is not None


def holds_credential(place: str) -> bool:
    return is_url(place) and _CREDENTIAL.search(place) is not None


def without_file_scheme(given: str) -> str:
    """The path of a `file:` URI. Anything else is left as it is."""
    if not given.startswith("file:"):
        return given
    from urllib.parse import unquote, urlsplit

    return unquote(urlsplit(given).path)


def absolute(given: str) -> str:
    """The place that a path or a URL names. Raises `ValueError` if it cannot be recorded."""
    if not given or "\0" in given:
        raise ValueError(f"{given!r} is not a path")
    if re.search("[\ud800-\udfff]", given):
        raise ValueError(f"the path {given!r} is not UTF-8 text")
    if not is_url(given := without_file_scheme(given)):
        # After a link, `..` leads somewhere else than the text suggests.
        head, climb, rest = os.path.expanduser(given).rpartition("/../")
        return os.path.abspath(os.path.join(os.path.realpath(head + climb), rest) if climb else rest)
    if holds_credential(given):
        raise ValueError("a file's URL is recorded, so it must hold no password, key or signature")
    return given


def name_in(place: str) -> str:
    if place.startswith(("http://", "https://")):
        from urllib.parse import unquote, urlsplit

        return unquote(urlsplit(place).path.rstrip("/").rpartition("/")[2]) or "index"
    return place.rstrip("/").rpartition("/")[2]
