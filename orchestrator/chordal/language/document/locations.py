"""Resolves what a document refers to against where the document lies."""

import os
import re
from urllib.parse import unquote, urljoin

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.\-]++:")


def is_url(location: str) -> bool:
    return bool(_SCHEME.match(location)) and "://" in location and not location.startswith("file://")


def resolve(reference: str, location: str | None) -> str:
    """An absolute path, or a URL. With no location, a relative reference starts at the current folder."""
    if _SCHEME.match(reference):
        return reference
    if not reference and location:
        return location
    if location and is_url(location):
        # urljoin resolves only the schemes that it knows.
        scheme, _, rest = location.partition(":")
        try:
            return scheme + urljoin("http:" + rest, reference).removeprefix("http")
        except ValueError:
            return reference
    folder = os.path.dirname(as_path(location)) if location else ""
    return os.path.abspath(os.path.join(folder, _unescape(reference))) + "/" * reference.endswith("/")


def as_path(location: str) -> str:
    if not location.startswith("file:"):
        return location
    return _unescape(re.sub("^file:(//(localhost)?)?", "", location))


def canonical(location: str) -> str:
    """Equal for two names of one file, so that recursion through a link is still seen."""
    return location if is_url(location) else os.path.realpath(as_path(location))


def _unescape(text: str) -> str:
    return unquote(text).replace("\0", "%00")
