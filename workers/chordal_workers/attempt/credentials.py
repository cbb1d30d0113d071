"""Resolves a resource's credential on the worker, just before the step."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

from chordal_shared.errors import Failure
from chordal_shared.model.plan import Resource
from chordal_shared.policy import Policy
from chordal_shared.settings import Settings
from chordal_shared.steps.error_classes import classify
from chordal_workers.attempt.failures import Declined

SecretStore = Callable[[str], str | None]
_FILE_STORES = ("file", "docker", "kubernetes")
_LARGEST_FILE = 1 << 20


class _BadCredential(Exception):
    pass


def resolve_credential(resource: Resource, ref: str, settings: Settings, policy: Policy) -> str:
    """Returns its value, or raises `Declined`, naming the reference and the store but never a value."""
    named = resource.credential_store or "env"
    place = f"resource {resource.id!r}: credential {ref!r} in store {named!r}"
    try:
        return _read(policy.secret_stores.get(named, named), ref, settings)
    except _BadCredential as error:
        raise Declined(Failure("HX-4102", f"{place} {error}", "not_found", structural=True)) from None
    except Exception as error:
        # The store's own words are left out: they could quote a value that we never got to see.
        message = f"{place} could not be read ({type(error).__name__})"
        raise Declined(Failure("HX-4102", message, classify(error))) from None


def _read(store: str, ref: str, settings: Settings) -> str:
    if any(part.upper().startswith("CHORDAL_") for part in ref.split("/")):
        raise _BadCredential("is one of Chordal's own settings, which are never credentials")
    if store == "env":
        value = os.environ.get(ref)
    elif store in _FILE_STORES:
        value = _read_file(Path(settings.secrets_dir), ref)
    else:
        value = _plug_in(store)(ref)
    if value is None:
        raise _BadCredential("was not found")
    if not isinstance(value, str) or not value.strip():
        raise _BadCredential("is empty, or is not text")
    if value.strip() in (settings.url, settings.webhook, settings.flower_auth):
        raise _BadCredential("holds one of Chordal's own settings, which are never credentials")
    return value


def _read_file(folder: Path, ref: str) -> str | None:
    # Links are followed first: Kubernetes mounts each secret as a link within the folder.
    path = (folder / ref).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise _BadCredential(f"is outside the secrets folder {folder}")
    if not path.is_file():
        raise _BadCredential(f"was not found in {folder}")
    if path.stat().st_size > _LARGEST_FILE:
        raise _BadCredential("is larger than 1 MB")
    return path.read_text("utf-8-sig").rstrip("\n")


@functools.cache
def _plug_in(store: str) -> SecretStore:
    from importlib.metadata import entry_points

    installed = entry_points(group="chordal.secret_stores")
    if store not in installed.names:
        known = ", ".join(["env", *_FILE_STORES, *sorted(installed.names)])
        raise _BadCredential(
            f"cannot be read: this worker has the stores {known}. Install a plug-in for {store!r}, "
            "or map it to one of those under [policy.secret_stores]"
        )
    read: SecretStore = installed[store].load()
    return read
