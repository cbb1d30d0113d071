"""Certificates are always checked: against the system's authorities, or a resource's `caFile`."""

import functools
import ssl

from chordal_workers.adapters.errors import bad_input


@functools.lru_cache(maxsize=16)
def verifying_context(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise bad_input(f"caFile {ca_file!r} cannot be read as certificates: {error}") from None
