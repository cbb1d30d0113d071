"""The fingerprint of the environment that a node declares, as this process finds it."""

import os
from functools import cache

import msgspec

from chordal_shared import identities
from chordal_shared.model.plan import Environment


def environment_fingerprint(declared: Environment) -> str:
    """Digests the declared variables, packages and image. Values may be secret, so none is recorded."""
    variables = {name: os.environb.get(os.fsencode(name)) for name in declared.variables}
    packages = {name: _version(name) for name in declared.packages}
    return identities.digest(msgspec.json.encode((variables, packages, declared.image), order="sorted"))


@cache
def _version(package: str) -> str | None:
    """The installed version. It is looked up once, as a process goes on using what it has imported."""
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
