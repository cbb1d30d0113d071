"""Certificates are always checked: against the system's authorities, or a resource's `caFile`."""

import ssl
import threading

from cachetools import LRUCache, cached

from chordal_workers.adapters.errors import bad_input


# With a condition, so that hundreds of attempts that start together do not each load the certificates.
@cached(LRUCache(16), condition=threading.Condition())
def verifying_context(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise bad_input(f"caFile {ca_file!r} cannot be read as certificates: {error}") from None
