"""Removes the parts that a bucket keeps of uploads whose writers were killed."""

from chordal.history.sealed.bundle import RUNS
from chordal.history.sealed.pack import PACKS
from chordal_shared.ledger import assignments
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.store.files import FILES
from chordal_shared.store.store import Store


def abort_dead_uploads(store: Store, ledger: Ledger, silent_since: float, dry_run: bool) -> int:
    """Returns how many there were.

    Files are uploaded by steps, so an upload of one that was listed before a moment with no step claimed is
    dead however young it is.
    """
    uploads = [upload for folder in ("blobs", PACKS, RUNS) for upload in store.uploads(folder)]
    idle = bool(uploads) and not assignments.any_exists(ledger)
    aborted = 0
    for upload in uploads:
        since = None if idle and f"/{FILES}/" in f"/{upload.key}" else silent_since
        aborted += store.abort(upload, if_idle_since=since, dry_run=dry_run)
    return aborted
