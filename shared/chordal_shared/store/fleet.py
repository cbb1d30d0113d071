"""The one store that a fleet shares: which it is, whose it is, and what it remembers of the ledger."""

import logging
import math
import os
import secrets
import time
from contextlib import suppress

from chordal_shared import identities
from chordal_shared.errors import Refused, Unavailable
from chordal_shared.ledger import fleet
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.settings import mask_url
from chordal_shared.store.marks import add_mark, marks_by_fleet, read_marks
from chordal_shared.store.store import Missing, Store

log = logging.getLogger("chordal.store")

IDENTITY = "store-id"
_OWNERS = "owners"
_TRIAL_BYTES = 64 * 1024
_MARK_AT_LEAST_EVERY = 60.0


class ForeignStore(Unavailable):
    """Another ledger keeps its runs of this namespace in the store."""

    code = "CH-1066"


class FleetStore:
    """The ledger names its store, and the store names one ledger for each namespace. The first worker with a
    store records both, and every process checks both.

    The store that it opens changes only once all that the thread has read from the ledger is confirmed.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._store: Store | None = None
        self._checked_at = -math.inf
        namespace = ledger.settings.namespace
        # The digest keeps two namespaces apart on a file system that ignores case.
        self._owner_path = f"{_OWNERS}/{namespace}.{identities.digest(namespace.encode())[-8:]}"

    def open(self) -> Store | None:
        """The fleet's store, if it has one. A client that names none uses the workers' URL."""
        if self._store is None:
            identity, shared_url = fleet.store(self._ledger)
            if identity is not None:
                self._store = self._proven(self._ledger.settings.store or shared_url, identity)
        return self._store

    def reopen(self) -> Store | None:
        """Proves it afresh. The folder that a lost volume leaves behind would take writes, and lose them."""
        if store := self.open():
            self._proven(store.url, self._identity())
        return store

    def intended(self) -> Store | None:
        """The fleet's store, or else the one in the settings, if a worker would be allowed to join it."""
        url = self._ledger.settings.store
        if (store := self.open()) or url is None:
            return store
        if self._rivals(store := Store(url)) and not self._is_in_home():
            raise self._foreign(store)
        return store

    def check_before_submitting(self) -> None:
        """Refuses another fleet's store, and notices a restore before new writes can make up for it.

        It asks the store once, and again after each failure of Redis.
        """
        if self._checked_at > self._ledger.connection.failed_at:
            return
        try:
            self.intended()
            self.check_mark()
        except ForeignStore:
            raise
        except Unavailable as error:
            log.info("a run is submitted without the store: %s", error)
        self._checked_at = time.monotonic()

    def join(self) -> None:
        """Checks that a worker or a reconciler has the fleet's store. The first to have one records it."""
        ledger, url = self._ledger, self._ledger.settings.store
        if self._identity() is None:
            if (store := self.intended()) is None:
                return
            if self._is_in_home() and (rivals := self._rivals(store)):
                self._displace(store, rivals)
            self._bind(store)
        self._store = store = self._proven(url, self._identity())
        self._claim(store)
        fleet.share_store_url(ledger, url if url and mask_url(url) == url else "")
        try:
            try_writing(store)
        except Unavailable as error:
            log.warning("finished runs and large values stay in Redis for now: %s", error)

    def adopt(self) -> list[str]:
        """Makes the store in the settings this ledger's, and returns the ids of the ledgers displaced."""
        ledger, url = self._ledger, self._ledger.settings.store
        if url is None:
            raise Refused("CHORDAL_STORE must name the store to adopt")
        identity = self._identity()
        store = Store(url) if identity is None else self._identified(url, identity)
        if not store.exists(IDENTITY):
            raise Refused(f"no fleet has used {mask_url(url)}, so there is nothing to adopt; start a worker")
        rivals = self._rivals(store) if identity is None else {self._owner(store)} - {None, ledger.fleet_id}
        displaced = sorted(filter(None, rivals))
        if displaced and identity is None:
            # A new ledger has forgotten every request of the old one, as an empty backup would have.
            ledger.begin_epoch()
        self._displace(store, set(displaced))
        self._bind(store)
        self.join()
        return displaced

    def keep_mark(self) -> None:
        """Leaves a mark if one is due. Call it every second.

        One is due at once after an effect or an operator's action, which a restore must not undo unnoticed,
        and within a minute of any other write.
        """
        ledger = self._ledger
        writes, news, marked = fleet.progress(ledger)
        if writes != (seen := ledger.seen):
            ledger.apply_anyway(ledger.write())  # Only a write shows that the two counts have one past.
        if writes < seen or writes == marked.writes or self.open() is None:
            return
        now = ledger.now()
        is_due = news != marked.news or abs(now - marked.time) > _MARK_AT_LEAST_EVERY
        if is_due and fleet.take_marking_turn(ledger):
            self.leave_mark()
            fleet.note_marked(ledger, fleet.WriteCounts(writes, now, news))

    def leave_mark(self) -> None:
        """Notes how far the ledger has got, so that a restore from an older backup can be noticed."""
        if store := self.reopen():
            # Checked first, or a restored ledger's count could hide the proof that it was restored.
            earlier = self._recall_marks(store)
            add_mark(store, self._ledger.fleet_id, self._ledger.seen, earlier)

    def check_mark(self) -> None:
        if store := self.reopen():
            self._recall_marks(store)

    def _recall_marks(self, store: Store) -> list[tuple[int, str]]:
        if marks := read_marks(store, self._ledger.fleet_id):
            self._ledger.recall(*(count for count, _ in marks))
        return marks

    def _identity(self) -> str | None:
        return fleet.store(self._ledger)[0]

    def _owner(self, store: Store) -> str | None:
        return _read(store, self._owner_path)

    def _is_in_home(self) -> bool:
        """Local mode's own store can only have belonged to an earlier Redis of the same home."""
        settings = self._ledger.settings
        return settings.local and settings.store == os.path.join(settings.home, "store")

    def _rivals(self, store: Store) -> set[str]:
        """The other ledgers that may own the namespace. One that has marks but no claim may own any."""
        if owner := self._owner(store):
            return {owner} - {self._ledger.fleet_id}
        marked = set(marks_by_fleet(store)) - {self._ledger.fleet_id}
        return marked and marked - {_read(store, path) for path in store.list(_OWNERS)}

    def _displace(self, store: Store, rivals: set[str]) -> None:
        owner = self._owner(store)
        store.write(self._owner_path, self._ledger.fleet_id.encode())
        # They would keep `gc` from removing anything that their fleet might still use.
        for path in marks_by_fleet(store).get(owner, ()) if owner in rivals else ():
            store.delete(path)

    def _bind(self, store: Store) -> None:
        if not store.exists(IDENTITY):
            store.create(IDENTITY, secrets.token_hex(16).encode())
        self._claim(store)
        fleet.bind_store(self._ledger, store.read(IDENTITY))

    def _claim(self, store: Store) -> None:
        if self._owner(store) is None:
            store.create(self._owner_path, self._ledger.fleet_id.encode())
        if self._owner(store) != self._ledger.fleet_id:
            raise self._foreign(store)

    def _proven(self, url: str | None, identity: str | None) -> Store:
        store = self._identified(url, identity)
        if self._owner(store) not in (None, self._ledger.fleet_id):
            raise self._foreign(store)
        return store

    def _identified(self, url: str | None, identity: str | None) -> Store:
        if not url:
            raise Unavailable("this fleet has a store; set CHORDAL_STORE to it", code="CH-1013")
        store = Store(url, self._ledger.connection.confirm)
        if identity is None or _read(store, IDENTITY) != identity:
            raise Unavailable(
                f"{mask_url(url)} is not the store that this fleet uses (its file {IDENTITY!r} should hold "
                f"{identity}); every worker needs the same CHORDAL_STORE, on a shared volume or bucket",
                code="CH-1013",
            )
        return store

    def _foreign(self, store: Store) -> ForeignStore:
        ledger, rivals = self._ledger, ", ".join(sorted(self._rivals(store)))
        return ForeignStore(
            f"the store {mask_url(store.url)} belongs to another fleet in namespace "
            f"{ledger.settings.namespace!r} (ledger {rivals}, and this one is "
            f"{ledger.fleet_id}), and their runs would replace each other. Give this fleet its own "
            "CHORDAL_STORE or CHORDAL_NAMESPACE. If the other ledger is gone for good, run "
            "`chordal adopt --reason TEXT`"
        )


def try_writing(store: Store) -> None:
    """Raises `Unavailable` unless a file can be created, replaced, read back and removed."""
    path, data = f"trial-{secrets.token_hex(8)}", secrets.token_bytes(_TRIAL_BYTES)
    store = Store(store.url)  # The trial rests on nothing in the ledger.
    try:
        store.create(path, b"")
        store.write(path, data)
        if store.read(path) != data:
            raise Unavailable(f"the store {mask_url(store.url)} does not give back what was written to it")
    finally:
        store.delete(path)


def _read(store: Store, path: str) -> str | None:
    with suppress(Missing):
        return store.read(path).decode(errors="replace").strip()
    return None
