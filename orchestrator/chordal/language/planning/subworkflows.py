"""Fetches a subworkflow's bytes and checks them against its digest."""

import hashlib
import os

from chordal.language.document.locations import as_path, is_url
from chordal_shared.identities import DIGEST_ALGORITHMS


class CannotLoad(Exception):
    """A subworkflow cannot be used. The message becomes part of the plan, so it names no location."""


def fetch(location: str, parent: str | None, max_bytes: int) -> bytes:
    """A subworkflow's bytes, up to one past the limit, so that the reader can refuse what is too large."""
    if is_url(location):
        return _fetch_url(location, max_bytes + 1)
    if parent and is_url(parent):
        raise CannotLoad("a document from a URL may not name a local file")
    path = as_path(location)
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise CannotLoad("it is not a regular file")
        with open(path, "rb") as file:
            return file.read(min(max_bytes, os.path.getsize(path)) + 1)
    except OSError as error:
        raise CannotLoad(error.strerror or type(error).__name__) from None


def _fetch_url(url: str, size: int) -> bytes:
    import fsspec

    if "::" in url.partition("://")[2].rpartition("]")[2] or "::" in url.partition("://")[0]:
        raise CannotLoad("a chain of URLs is not allowed")
    try:
        with fsspec.open(url, "rb", expand=False) as file:
            return bytes(file.read(size))
    except ImportError as error:
        raise CannotLoad(str(error)) from None
    except Exception as error:  # Each filesystem raises errors of its own, whose text may hold a password.
        raise CannotLoad(type(error).__name__) from None


def check_digest(source: bytes, declared: str) -> None:
    algorithm, _, wanted = declared.strip().lower().partition(":")
    if algorithm not in DIGEST_ALGORITHMS:
        raise CannotLoad(f"its digest must start with one of {', '.join(DIGEST_ALGORITHMS)} and a colon")
    if (actual := hashlib.new(algorithm, source).hexdigest()) != wanted:
        raise CannotLoad(f"its digest is {algorithm}:{actual}, not the one declared")
