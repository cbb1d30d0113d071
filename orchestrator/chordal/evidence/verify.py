"""Verifies a bundle by itself, without Redis.

The checks go from the outside in, and the later ones run only on files that the earlier ones found sound:

1. The manifest matches its checksum and, if there is one, its signature.
2. Each file has the digest and size that the manifest lists. This finds accidental damage.
3. The plan and documents are those that the run was submitted with.
4. The events, the records and the plan agree, and describe a legal run (`consistency`). This finds an edit by
   someone who also rewrote the digests. An edit that leaves a legal run is found only by a signature.
5. The indexes and the manifest's fingerprints come out the same when they are derived again (`indexes`).
6. Each large value is there, and matches its digest.
7. So is each stored file, in the store or in the export. A user's own file that has changed is only noted.

Events and records are each decoded once, in batches, for steps 4 and 5 together. A bundle may hold anything,
so whatever fails while a file is read becomes a problem of that file, and is not raised.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import msgspec

from chordal.evidence.consistency import ConsistencyCheck
from chordal.evidence.indexes import Indexer
from chordal.evidence.signatures import check_signer
from chordal.evidence.stored_files import faults_of, genuine_among, refs_of
from chordal.history.sealed import format as files
from chordal.history.sealed.bundle import Bundle, FileHasher, OtherFormat, checksum_line
from chordal.history.sealed.format import Damaged, Erasure, Manifest, RecordLine, SecondReceipt, ValueLine
from chordal.history.sealed.view import BundleView, value_text
from chordal_shared.errors import Refused
from chordal_shared.files.reference import LOST, FileRef
from chordal_shared.model.events import EventLine
from chordal_shared.model.fields import HEAD
from chordal_shared.model.records import Head, RunResult
from chordal_shared.store.files import KEY_PATH, FileStore, file_path
from chordal_shared.store.store import Corrupt, Missing

_MOST_PROBLEMS = 100
_MOST_NOTED = 5


class BundleProblem(msgspec.Struct, frozen=True):
    file: str
    message: str


class Verification(msgspec.Struct):
    """What `chordal verify` reports."""

    bundle: str
    intact: bool = True
    evidence: str = "verified"
    run: str | None = None
    outcome: str | None = None
    signed_by: str | None = None
    """The trusted key that signed it."""
    erased: Erasure | None = None
    problems: list[BundleProblem] = []
    more_problems: int = 0
    files: int = 0
    """How many stored files and folders had their content checked."""
    notes: list[str] = []

    def add_problem(self, file: str, message: str) -> None:
        self.intact, self.evidence = False, "finalized"
        if len(self.problems) < _MOST_PROBLEMS:
            self.problems.append(BundleProblem(file, message))
        else:
            self.more_problems += 1

    def add_conflict(self, found: SecondReceipt) -> None:
        told = f"attempt {found.attempt} of {found.operation} was given up, yet took effect (key {found.key})"
        if found.acknowledged:
            self.notes.append(f"{told} (acknowledged by {found.acknowledged})")
        else:
            self.add_problem(files.EFFECTS, f"{told}, and nobody has acknowledged the conflict")


def verify_bundle(bundle: Bundle, trusted: Mapping[str, bytes]) -> Verification:
    """Checks everything. With any `trusted` keys, one of them must have signed the bundle."""
    found = Verification(bundle.where)
    manifest = _check_manifest(bundle, found, trusted)
    if manifest is None:
        return found
    found.run, found.outcome, found.erased = manifest.run, manifest.outcome, manifest.erased
    if _check_files(bundle, found):
        _check_contents(BundleView(bundle), found)
        if found.intact:
            with _blaming(found, files.RECORDS):
                _check_stored_files(bundle, found)
    for conflict in manifest.conflicts:
        found.add_conflict(conflict)
    return found


@contextmanager
def _blaming(found: Verification, file: str) -> Iterator[None]:
    """Records a failure to read as a problem of the file."""
    try:
        yield
    except (Damaged, Missing, Corrupt) as error:
        found.add_problem(file, error.message.removeprefix(f"{file} "))
    except (msgspec.DecodeError, LookupError, ValueError, TypeError, AttributeError, Refused) as error:
        found.add_problem(file, f"does not fit the rest of the bundle: {error!r:.300}")


def _check_manifest(bundle: Bundle, found: Verification, trusted: Mapping[str, bytes]) -> Manifest | None:
    text = checksum = None
    with _blaming(found, files.MANIFEST):
        text = bundle.read(files.MANIFEST)
    with _blaming(found, files.CHECKSUM):
        checksum = bundle.read(files.CHECKSUM)
    if text is None:
        return None
    if checksum not in (None, checksum_line(text)):
        found.add_problem(files.MANIFEST, f"does not match {files.CHECKSUM}; one of the two has changed")
    manifest = None
    try:
        with _blaming(found, files.MANIFEST):
            manifest = bundle.manifest
    except OtherFormat:
        if found.intact:
            raise
    if manifest is not None:
        with _blaming(found, files.SIGNATURE):
            found.signed_by = check_signer(bundle, text, trusted)
        if manifest.signer and not trusted:
            found.notes.append(
                f"no trusted key was given, so the signature of {manifest.signer.key_id!r} proves nothing"
            )
    return manifest


def _check_files(bundle: Bundle, found: Verification) -> bool:
    before = len(found.problems)
    for name in files.CONTENTS:
        with _blaming(found, name):
            bundle.check(name)
    known = (*files.CONTENTS, files.MANIFEST, files.CHECKSUM, files.SIGNATURE, files.STORED)
    for name in bundle.names():
        if name not in known:
            found.notes.append(f"{name} is no part of the bundle, and was not checked")
    return len(found.problems) == before


def _check_contents(view: BundleView, found: Verification) -> None:
    """Stops at the first file that cannot be read, since each check builds on the one before."""
    manifest, derived = view.manifest, {name: FileHasher() for name in files.INDEXES}
    with _blaming(found, files.PLAN):
        if (head := view.get(HEAD, Head)) is None:
            found.add_problem(files.RECORDS, f"has no {HEAD}")
            return
        if head.lineage is None and head.first_run != manifest.run:
            mismatch = f"names run {manifest.run!r}, and the records {head.first_run!r}"
            found.add_problem(files.MANIFEST, mismatch)
        if _plan_key(view) != head.plan:
            raise Damaged(f"and {files.DOCUMENT} are not those that the run was submitted with")
        consistency = ConsistencyCheck(view, found.add_problem)
        sinks = {name: hasher.add for name, hasher in derived.items()}
        indexer = Indexer(view.sparse_program, head, manifest.namespace, sinks, view.erased)
        with _blaming(found, files.EVENTS):
            for events in view.bundle.batches(files.EVENTS, EventLine):
                consistency.add_events(events)
                indexer.add_events(events)
            with _blaming(found, files.RECORDS):
                _check_records(view.bundle, consistency, indexer)
                found.notes += consistency.notes
                _check_derived(view, indexer, derived, found)


def _check_records(bundle: Bundle, consistency: ConsistencyCheck, indexer: Indexer) -> None:
    last = ""
    for records in bundle.batches(files.RECORDS, RecordLine):
        for record in records:
            if record.field <= last:
                raise Damaged(f"has {record.field} twice, or out of order")
            last = record.field
        for operation in indexer.add_records(records):
            consistency.add_operation(*operation)
    consistency.finish()


def _check_derived(
    view: BundleView, indexer: Indexer, derived: dict[str, FileHasher], found: Verification
) -> None:
    manifest = view.manifest
    for name, hasher in derived.items():
        if hasher.file != manifest.files.get(name, FileHasher().file):
            found.add_problem(name, f"is not what {files.EVENTS} and {files.RECORDS} give")
    with _blaming(found, files.MANIFEST):
        expected = indexer.manifest(manifest.run, view.result() or RunResult(""))
        for field in ("workflow", "submitted", "ended", "fingerprints", "outputs", "first_run", "refers_to"):
            if getattr(manifest, field) != getattr(expected, field):
                found.add_problem(files.MANIFEST, f"its `{field}` is not what the events and records give")
    with _blaming(found, files.VALUES):
        _check_values(view.bundle, indexer.blobs, found)


def _plan_key(view: BundleView) -> str:
    hasher = FileHasher(view.bundle.chunks(files.PLAN))
    hasher.add(msgspec.msgpack.encode(view.documents()))
    return hasher.file.digest[-32:]


def _check_values(bundle: Bundle, wanted: set[str], found: Verification) -> None:
    for line in bundle.lines(files.VALUES, ValueLine):
        if line.value or line.digest in wanted:
            with _blaming(found, files.VALUES):
                value_text(bundle, line)
        wanted.discard(line.digest)
    for digest in sorted(wanted):
        found.add_problem(files.VALUES, f"lacks the value {digest}")


def _check_stored_files(bundle: Bundle, found: Verification) -> None:
    refs = refs_of(bundle)
    stored = {ref for ref in refs if ref.place is None}
    if bundle.store is None:
        checked = _check_exported(bundle, stored, found)
    else:
        genuine, changed = genuine_among(refs, bundle.store), []
        checked = stored.intersection(genuine)
        for ref, error in faults_of(genuine, FileStore(bundle.store)):
            if ref.place is not None:
                changed.append(error.message)
            elif error.code == LOST:
                found.add_problem(file_path(ref.digest), error.message)
            else:
                raise error
        found.notes += changed[:_MOST_NOTED]
        if len(changed) > _MOST_NOTED:
            found.notes.append(f"{len(changed) - _MOST_NOTED:,} more outside files have changed or gone")
    found.files = len(checked)
    if unknown := sorted(ref.name for ref in stored - checked):
        found.notes.append(
            f"{len(unknown):,} values, such as {unknown[0]!r}, look like stored files and were not checked: "
            + (
                f"the store's {KEY_PATH} did not make them"
                if bundle.store
                else "the bundle does not list them"
            )
        )


def _check_exported(bundle: Bundle, stored: set[FileRef], found: Verification) -> set[FileRef]:
    """Checks the files that the manifest lists, and returns the references that those stand for."""
    listed = {name: file for name, file in bundle.manifest.files.items() if name not in files.CONTENTS}
    names = {files.stored_name(ref.digest): ref.name for ref in stored}
    for name, file in listed.items():
        if name != files.stored_name(file.digest) or not file.digest.removeprefix("sha256:").isalnum():
            found.add_problem(files.MANIFEST, f"lists {name!r:.100}, which is not named after its digest")
            continue
        try:
            bundle.check(name)
        except Damaged as error:
            what = f" (it is the run's {names[name]!r})" if name in names else ""
            found.add_problem(name, error.message.removeprefix(f"{name} ") + what)
    return {ref for ref in stored if files.stored_name(ref.digest) in listed or not (ref.size or ref.folder)}
