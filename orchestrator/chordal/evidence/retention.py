"""Retention: removes old bundles, and then the large values and stored files that nothing refers to any more.

It runs beside a working fleet and takes no lock, so whatever is in doubt is kept. `collect` goes like this:

1. Seal the runs that have ended, and read what each bundle in the store refers to.
2. Expire cache entries, if asked to.
3. Find the runs that are past retention. One stays if a cache entry, a promotion, an open conflict or a live
   run needs it, or if a run that stays refers to it or is of its family.
4. Mark each of the rest as removed, and then delete its archive or take it out of its pack. Its summary
   stays, so its id is not reused.
5. Delete the values that no live run and no bundle names, and that are older than `GRACE`. None is deleted if
   any run or bundle cannot be read, or if another fleet has used the store. Stored files go by the same rule,
   and a schedule or a cache entry keeps one too. No file outside the store is ever touched.

Live runs are always read before new bundles, so a run that is sealed meanwhile is seen in one or the other.
A pass that is cut short leaves only what the next one removes. `erase` does step 5 for a single run, after
rewriting its bundle without its values. A run that is in a pack first gets an archive of its own.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import compress

import msgspec

from chordal.engine.arguments import optional_reason
from chordal.engine.engine import Engine
from chordal.evidence import references
from chordal.evidence.dead_uploads import abort_dead_uploads
from chordal.evidence.erase import erase_bundle
from chordal.evidence.file_sweep import FileSweep
from chordal.evidence.packing import place_in_pack, tidy
from chordal.evidence.promote import PROMOTIONS, promotions_of, records_folder
from chordal.evidence.references import StoredBundle
from chordal.evidence.sealing import seal_all, sealed_bundle, unpack
from chordal.history import audit
from chordal.history.conflicts import conflicts_of, runs_in_conflict
from chordal.history.sealed.bundle import RUNS, SUPERSEDED, Bundle, archive_path, superseded_paths
from chordal.history.sealed.format import Damaged, Erasure
from chordal.history.sealed.pack import PACKS, pack_name
from chordal.history.sealed.summary import readable_summaries, set_evidence, summary_of
from chordal.history.unreadable import Unreadable, passing_over
from chordal_shared.cache.cache import LATEST
from chordal_shared.durations import Duration, in_seconds
from chordal_shared.errors import ChordalError, Refused, Unavailable
from chordal_shared.files import streams
from chordal_shared.ledger import assignments, conflicts, runs, summaries
from chordal_shared.ledger.durability import rewrite_append_only_file
from chordal_shared.model.records import Sealed
from chordal_shared.store.marks import marks_by_fleet
from chordal_shared.store.store import Missing, Store, blob_path, is_blob

Age = Duration | None
RETENTION = 30 * 86_400.0
GRACE = 3600.0
"""A value is stored before the write that refers to it, so a young one may be in use unseen."""
_REMOVED_AT_ONCE = 500


class Collected(msgspec.Struct):
    """What `chordal gc` did, or in a dry run would do."""

    dry_run: bool
    removed: list[str] = []
    kept: dict[str, str] = {}
    """The runs that are past retention and stay, each with the reason."""
    values: int = 0
    files: int = 0
    cache_entries: int = 0
    leftovers: int = 0
    erased: Erasure | None = None
    notes: list[str] = []


class Collector:
    """One pass of `collect` or `erase`."""

    def __init__(self, engine: Engine, by: str, *, dry_run: bool) -> None:
        store = engine.store.reopen()
        if store is None:
            message = "this fleet has no store, so its runs stay in Redis; set CHORDAL_STORE"
            raise Refused(message, code="CH-5009")
        self._engine, self._ledger, self._by = engine, engine.ledger, by
        self._store: Store = store
        self._namespace, self._now = engine.ledger.settings.namespace, engine.ledger.now()
        self._read: set[str] = set()
        self._unreadable: list[str] = []
        self._bundles: dict[str, StoredBundle] = {}
        self._done = Collected(dry_run)
        self._files = FileSweep(store)

    def collect(self, older_than: Age, keep_last: int, cache_older_than: Age) -> Collected:
        age, cache_age = _seconds(older_than), _seconds(cache_older_than)
        if keep_last < 0:
            raise Refused(f"keep_last cannot be {keep_last}")
        try:
            seal_all(self._engine, report=self._add_note)
        except Unavailable as error:
            # The store may be full, and that is what this is for.
            self._done.notes.append(f"some finished runs stay in Redis for now: {error}")
        self._read_new_bundles()
        cached = self._expire_cache(cache_age)
        own = {stored.run: stored for stored in self._bundles.values() if stored.run is not None}
        expired = self._expired(own, RETENTION if age is None else age, keep_last)
        reasons = self._reasons_to_keep(expired, cached)
        self._done.kept = {run: reasons[run] for run in sorted(expired & reasons.keys())}
        # The first of a family goes first, so that a crash never leaves it without what came after it.
        doomed = sorted(expired - reasons.keys(), key=lambda run: own[run].ended)
        for first in range(0, len(doomed), _REMOVED_AT_ONCE):
            self._remove({run: own[run] for run in doomed[first : first + _REMOVED_AT_ONCE]})
        removed = set(self._done.removed)
        for path, stored in self._bundles.items():
            if stored.run in removed:
                self._bundles[path] = stored._replace(run=None, blobs=frozenset(), files=frozenset())
        self._tidy_packs()
        self._sweep_values([own[run] for run in self._done.removed], everything=True)
        self._done.notes += [f"{path} cannot be read, and stays" for path in self._unreadable]
        self._delete_leftovers()
        try:
            dry_run = self._done.dry_run
            self._done.leftovers += abort_dead_uploads(self._store, self._ledger, self._now - GRACE, dry_run)
        except Unavailable as error:
            self._add_note(f"the parts of unfinished uploads stay: {error.message}")
        if self._done.removed:
            self._record("gc", removed=len(self._done.removed))
        return self._done

    def erase(self, run_id: str, reason: str | None) -> Collected:
        """Replaces a run's values with their digests. Repeating it finishes one that was cut short."""
        reason = optional_reason(reason)
        done, bundle = self._done, sealed_bundle(self._engine, run_id)
        if not done.dry_run:
            unpack(self._engine, run_id)
            bundle = sealed_bundle(self._engine, run_id)
        self._read_new_bundles()
        self._remove_from_packs(run_id)
        copies = [bundle, *self._earlier_copies(bundle)]
        before = [self._bundles[copy.where] for copy in copies if copy.where in self._bundles]
        done.erased, *_ = [
            copy.manifest.erased or erase_bundle(copy, self._by, reason, self._now, dry_run=done.dry_run)
            for copy in copies
        ]
        self._bundles |= {
            stored.path: stored._replace(blobs=frozenset(), files=frozenset()) for stored in before
        }
        for entry in references.cache_entries(self._store):
            if entry.run == run_id:
                done.cache_entries += self._delete(entry.path)
            self._files.note_cached(entry.files, is_kept=entry.run != run_id)
        for path in self._delete_leftovers():
            if path.startswith((PACKS, RUNS)):
                note = "may hold a copy of the values; if its sealer died, `chordal gc` removes it in an hour"
                self._add_note(f"the unfinished file {path} {note}")
        self._forget_late_receipts(run_id)
        self._sweep_values(before, everything=False)
        if left := len({digest for stored in before for digest in stored.blobs}) - done.values:
            done.notes.append(
                f"{left:,} large values stay for now; `chordal gc` removes each once nothing may use it"
            )
        if left := len(self._files.paths_of(before)) - done.files:
            done.notes.append(
                f"{left:,} stored files stay for now; `chordal gc` removes each once nothing may use it"
            )
        bundles = self._bundles.values()
        borrowers = {stored.run or stored.path for stored in bundles if run_id in stored.refers_to}
        for run in runs.live_ids(self._ledger):
            with passing_over(run, self._add_note):
                if run_id in references.live_sources(self._ledger, run):
                    borrowers.add(run)
        for run in sorted(borrowers):
            done.notes.append(f"run {run!r} took results from it, and keeps its own copies")
        if not done.dry_run:
            set_evidence(self._ledger, [run_id], "finalized")
        self._record("erase", run=run_id, reason=reason)
        if not done.dry_run and (obstacle := rewrite_append_only_file(self._ledger.connection)):
            self._add_note(f"Redis's own files hold the values until it next rewrites them: {obstacle}")
        return done

    def _remove_from_packs(self, run_id: str) -> None:
        """Takes out the run's spare copies. Those of its earlier endings are set aside as archives."""
        for path in () if self._done.dry_run else sorted(self._read):
            if self._bundles.pop(place_in_pack(path, run_id), None):
                try:
                    tidy(self._ledger, self._store, path)
                except (Damaged, Unreadable) as error:
                    self._add_note(f"{path} keeps a copy of the values: {error.message}")
        for path in self._unreadable:
            if path.startswith(PACKS):
                self._add_note(f"{path} cannot be read, and may keep a copy of the values")
        self._read_new_bundles()

    def _earlier_copies(self, bundle: Bundle) -> Iterator[Bundle]:
        """Yields the bundles of earlier endings, if a restored ledger has finished the run again."""
        for path in superseded_paths(self._store, archive_path(self._namespace, bundle.manifest.run)):
            with passing_over(bundle.manifest.run, self._add_note):
                earlier = Bundle.in_store(self._store, path)
                if earlier.manifest.submitted == bundle.manifest.submitted:
                    earlier.require_intact()
                    yield earlier
                else:
                    self._add_note(f"{path} is of another run with this id, and keeps its values")

    def _add_note(self, problem: str) -> None:
        if problem not in self._done.notes:
            self._done.notes.append(problem)

    def _read_new_bundles(self) -> None:
        # In the order in which a run can move, so that one that moves meanwhile is seen in one or the other.
        for folder in (PACKS, RUNS, SUPERSEDED):
            paths = [path for path in self._store.list(folder) if path not in self._read]
            self._read.update(paths)
            with_files = bool(self._files.paths)
            for stored in references.read_bundles(
                self._store, paths, self._ledger, self._unreadable, with_files=with_files
            ):
                self._bundles[stored.path] = stored

    def _expire_cache(self, older_than: float | None) -> set[str]:
        """Returns the runs that the remaining entries came from."""
        sources = set()
        for path, source, files in references.cache_entries(self._store):
            is_old = older_than is not None and self._delete_if_written_before(path, self._now - older_than)
            self._done.cache_entries += is_old
            self._files.note_cached(files, is_kept=not is_old)
            if source is not None and not is_old:
                sources.add(source)
        if older_than is not None:
            for path in self._store.list(LATEST):
                self._delete_if_written_before(path, self._now - older_than)
        return sources

    def _expired(self, own: dict[str, StoredBundle], older_than: float, keep_last: int) -> set[str]:
        """The runs that are past retention. A bundle that this ledger has not sealed is not its to remove."""
        by_workflow = defaultdict(list)
        for run in sorted(own, key=lambda run: -own[run].ended):
            by_workflow[own[run].workflow].append(run)
        surplus = (run for newest_first in by_workflow.values() for run in newest_first[keep_last:])
        old = [run for run in surplus if own[run].ended <= self._now - older_than]
        sealed = readable_summaries(self._ledger, old)
        return {run for run in old if run in sealed or self._summary(run)}

    def _summary(self, run_id: str) -> Sealed | None:
        with passing_over(run_id, self._add_note):
            return summary_of(self._ledger, run_id)
        return None

    def _reasons_to_keep(self, expired: set[str], cached: set[str]) -> dict[str, str]:
        reasons = dict.fromkeys(cached, "a cache entry came from it")
        reasons |= dict.fromkeys(runs_in_conflict(self._ledger), "it has an open conflict")
        reasons |= dict.fromkeys(self._promoted(expired), "an output of it was promoted")
        for run in runs.live_ids(self._ledger):
            problems: list[str] = []
            with passing_over(run, problems.append):
                for source, how in references.live_sources(self._ledger, run).items():
                    reasons[source] = f"the live run {run!r} {how}"
            for problem in problems:
                self._add_note(problem)
                reasons = dict.fromkeys(expired, f"run {run!r} cannot be read, and may refer to it") | reasons
        self._read_new_bundles()
        own = {stored.run: stored for stored in self._bundles.values() if stored.run is not None}
        reasons = self._kept_for_unreadable_bundles({run: own[run] for run in expired}) | reasons
        families = defaultdict(list)
        for run, stored in own.items():
            families[stored.family].append(run)
        staying = [run for run in own if run not in expired or run in reasons]
        for run in staying:
            # A family stays whole: its latest member knows of effects that the earlier ones do not.
            for other in (*own[run].refers_to, *families.pop(own[run].family, ())):
                if other in expired and other not in reasons:
                    how = "refers to it" if other in own[run].refers_to else "shares its keys"
                    reasons[other] = f"run {run!r}, which is kept, {how}"
                    staying.append(other)
        return reasons

    def _kept_for_unreadable_bundles(self, expired: dict[str, StoredBundle]) -> dict[str, str]:
        """Keeps what a run with an unreadable bundle may refer to: any other, unless its summary says not."""
        reasons = {}
        packs = [pack_name(path) for path in self._unreadable if path.startswith(PACKS)]
        alone = references.sealed_runs_at(self._ledger, set(self._unreadable)).values()
        for run in (*alone, *summaries.in_packs(self._ledger, packs)):
            summary = self._summary(run)
            may_refer = summary is None or summary.ended is None or summary.refers
            for other, stored in expired.items():
                if may_refer or run in stored.refers_to:
                    reasons[other] = f"the bundle of run {run!r} cannot be read, and the two may be related"
        return reasons

    def _promoted(self, run_ids: Iterable[str]) -> list[str]:
        folders = {path.rpartition("/")[0] for path in self._store.list(PROMOTIONS)}
        tried = (run for run in run_ids if folders and records_folder(self._namespace, run) in folders)
        return list(filter(self._is_promoted, tried))

    def _is_promoted(self, run_id: str) -> bool:
        """Whether an output of it was promoted. A record that cannot be read may say so, and counts."""
        with passing_over(run_id, self._add_note):
            promotions = promotions_of(self._store, self._namespace, run_id)
            return any(one.status in ("started", "promoted") for one in promotions)
        return True

    def _remove(self, doomed: dict[str, StoredBundle]) -> None:
        for run_id in self._promoted(doomed):
            self._done.kept[run_id] = "an output of it was promoted"
            del doomed[run_id]
        if not self._done.dry_run:
            set_evidence(self._ledger, list(doomed), "removed")
        for run_id, stored in doomed.items():
            if stored.pack is None:
                self._delete(stored.path)
            self._done.removed.append(run_id)

    def _tidy_packs(self) -> None:
        """Takes removed runs and spare copies out. Packs that go whole are first, to make room."""
        kept = {stored.pack for stored in self._bundles.values() if stored.run is not None}
        untidy = {stored.pack for stored in self._bundles.values() if stored.pack and stored.run is None}
        for path in () if self._done.dry_run else sorted(untidy, key=kept.__contains__):
            try:
                tidy(self._ledger, self._store, path)
            except ChordalError as error:
                self._add_note(f"{path} stays as it is for now: {error.message}")

    def _sweep_values(self, gone: list[StoredBundle], *, everything: bool) -> None:
        """Deletes unused values and files: those of the bundles that are `gone`, or `everything`."""
        ledger, grace_ends = self._ledger, self._now - GRACE
        ages = dict.fromkeys(
            [*filter(is_blob, self._store.list("blobs")), *self._files.paths] if everything else (),
            grace_ends,
        )
        idle = not assignments.any_exists(ledger)
        for stored in gone:
            # With no step claimed, a value that nobody has stored since the run ended is that run's alone.
            for path in (*map(blob_path, stored.blobs), *self._files.paths_of([stored])):
                ages[path] = max(ages.get(path, grace_ends), stored.ended if idle else grace_ends)
        if not ages:
            return
        obstacles: list[str] = []
        used = references.live_blobs(ledger, obstacles.append)
        live = references.live_files(ledger, self._store, obstacles.append) if self._files.paths else set()
        self._read_new_bundles()
        used.update(*(stored.blobs for stored in self._bundles.values()))
        needed = {
            *map(blob_path, used),
            *self._files.needed(live, self._bundles.values(), idle, obstacles.append),
        }
        obstacles += [f"{path} cannot be read" for path in self._unreadable]
        obstacles += [
            f"another fleet has used this store (if it is gone for good, delete {marks[-1]})"
            for fleet, marks in marks_by_fleet(self._store).items()
            if fleet != ledger.fleet_id
        ]
        what = "large value or stored file" if self._files.paths else "large value"
        self._done.notes += [
            f"no {what} was removed, because {obstacle}" for obstacle in dict.fromkeys(obstacles)
        ]
        unused = [] if obstacles else sorted(ages.keys() - needed)
        deleted = streams.for_each(
            lambda path: self._delete_if_written_before(path, ages[path]),
            unused,
            waits=not self._store.is_local,
        )
        self._done.files += sum(path in self._files.paths for path in compress(unused, deleted))
        self._done.values += sum(deleted) - self._done.files

    def _delete_leftovers(self) -> list[str]:
        """Deletes the files of writers that died. Returns the unfinished files that are too young to tell."""
        unfinished = list(self._store.unfinished())
        young = [path for path in unfinished if not self._delete_if_written_before(path, self._now - GRACE)]
        self._done.leftovers += len(unfinished) - len(young)
        return young

    def _forget_late_receipts(self, run_id: str) -> None:
        for conflict in () if self._done.dry_run else conflicts_of(self._ledger, run_id):
            if conflict.outputs:
                conflicts.overwrite(self._ledger, msgspec.structs.replace(conflict, outputs=None))

    def _delete_if_written_before(self, path: str, moment: float) -> bool:
        with suppress(Missing):
            return self._store.modified(path) <= moment and self._delete(path)
        return False

    def _delete(self, path: str) -> bool:
        if not self._done.dry_run:
            self._store.delete(path)
        return True

    def _record(self, action: str, **detail: object) -> None:
        if not self._done.dry_run:
            audit.record(write := self._ledger.write(), action, self._by, **detail)
            self._ledger.apply_anyway(write)


def _seconds(age: Age) -> float | None:
    seconds = None if age is None else in_seconds(age)
    if seconds is not None and not seconds >= 0:
        raise Refused(f"an age cannot be {age}")
    return seconds
