"""Backs a fleet up while it runs, and restores it."""

import os
from contextlib import closing
from datetime import UTC, datetime
from typing import BinaryIO, NamedTuple

import msgspec

from chordal.engine.engine import Engine
from chordal.local.scratch_server import serving
from chordal_shared.errors import Refused
from chordal_shared.ledger import snapshots
from chordal_shared.ledger.connecting import address_of, connect, keys_of
from chordal_shared.ledger.durability import check_server
from chordal_shared.settings import Settings, mask_url
from chordal_shared.store.backups import Backups, Manifest
from chordal_shared.store.fleet import IDENTITY
from chordal_shared.store.store import Store

_REFUSED = "CH-1191"


class BackedUp(NamedTuple):
    name: str
    files: int
    copied: int
    removed: list[str]


def back_up(engine: Engine, destination: str, keep: int | None = None) -> BackedUp:
    """Saves the ledger and then the store, which so has every value that the saved ledger refers to."""
    ledger, backups = engine.ledger, Backups(destination)
    with ledger.connection.provisional():  # A backup matters most when no replica is left.
        store = engine.store.open()
    if store and (_is_within(destination, store.url) or _is_within(store.url, destination)):
        raise Refused(f"{mask_url(destination)} must lie apart from the store", code=_REFUSED)
    last = backups.read() if backups.names() else None
    if last and last.fleet != ledger.fleet_id:
        # A fleet that has lost its ledger must not push out the backups that would bring it back.
        raise Refused(
            f"{mask_url(destination)} has the backups of another ledger ({last.fleet}, in namespace "
            f"{last.namespace!r}). Restore from it, or back this one up elsewhere",
            code=_REFUSED,
        )
    name = datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%f")[:-3] + "Z"
    settings = ledger.settings
    manifest = Manifest(name, settings.namespace, ledger.fleet_id, address_of(settings).database, {})
    with backups.place.open_write(manifest.snapshot) as file:
        snapshots.save_snapshot(ledger.connection, file)
    files, copied = backups.add_files(store, last.files if last else {}) if store else ({}, 0)
    backups.finish(msgspec.structs.replace(manifest, files=files))
    return BackedUp(name, len(files), copied, backups.prune(keep) if keep else [])


def restore(settings: Settings, source: str, name: str | None, *, replace: bool) -> tuple[str, int]:
    """Restores the ledger, and the store if that is lost too. Returns the backup's name and the files copied.

    `source` is where `back_up` wrote to, or an RDB file.
    """
    if name and os.path.isfile(source):
        raise Refused(f"{source} is one snapshot, so it has no backup called {name!r}", code=_REFUSED)
    with closing(connect(settings)) as target:
        check_server(target, settings.durability)
        keys, where = keys_of(settings), f"namespace {settings.namespace!r} at {target.address}"
        if snapshots.has_workers(target, keys):
            raise Refused(f"{where} has workers; stop them and every reconciler first", code=_REFUSED)
        if snapshots.has_runs(target, keys) and not replace:
            message = f"{where} has runs or schedules, which a restore discards; give --replace to do that"
            raise Refused(message, code=_REFUSED)
        backups = Backups(source)
        manifest = None if os.path.isfile(source) else backups.read(name)
        database = manifest.database if manifest else address_of(settings).database
        with _open_snapshot(backups, manifest) as file, serving(file, database) as scratch:
            theirs = snapshots.find_ledger(scratch, settings.namespace)
            copied = _restore_store(settings, backups, manifest) if manifest and manifest.files else 0
            snapshots.replace_ledger(scratch, theirs, target, keys)
    return manifest.name if manifest else source, copied


def _open_snapshot(backups: Backups, manifest: Manifest | None) -> BinaryIO:
    return backups.place.open_read(manifest.snapshot) if manifest else open(backups.place.url, "rb")


def _restore_store(settings: Settings, backups: Backups, manifest: Manifest) -> int:
    """Leaves a store that has survived as it is, or runs that were erased since would come back."""
    if settings.store is None:
        raise Refused(
            "the backup has a store; set CHORDAL_STORE to where that is, or is to be", code=_REFUSED
        )
    store = Store(settings.store)
    if store.exists(IDENTITY):
        if store.read(IDENTITY) != backups.read_file(IDENTITY):
            message = f"{mask_url(store.url)} is not the store that was backed up; name that, or an empty one"
            raise Refused(message, code=_REFUSED)
        return 0
    backups.restore_files(manifest.files.keys() - {IDENTITY}, store)
    backups.restore_files([IDENTITY], store)  # Last, since it is what shows that the store is whole.
    return len(manifest.files)


def _is_within(inner: str, outer: str) -> bool:
    inner, outer = (url if "://" in url else os.path.realpath(url) for url in (inner, outer))
    return f"{inner.rstrip('/')}/".startswith(f"{outer.rstrip('/')}/")
