"""The fingerprint of the environment that a node declares, as this process finds it."""

import os
from functools import cache

import msgspec

from chordal_shared import identities
from chordal_shared.model.plan import Environment


def environment_fingerprint(declared: Environment) -> str:
    """Values go into it and are never recorded, since a variable may hold a secret."""
    variables = {name: os.environb.get(os.fsencode(name)) for name in declared.variables}
    packages = {name: _version(name) for name in declared.packages}
    return identities.digest(msgspec.json.encode((variables, packages, declared.image), order="sorted"))


@cache
def _version(package: str) -> str | None:
    """Looked up once, as a process goes on using what it has imported."""
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
