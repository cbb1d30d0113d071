"""The files that a bundle refers to: finding them, checking them, and carrying them in an export."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from chordal.history.sealed.bundle import Bundle, reading
from chordal.history.sealed.format import RECORDS, VALUES, RecordLine, ValueLine, stored_name
from chordal.history.sealed.view import value_text
from chordal_shared.errors import Refused
from chordal_shared.files import streams
from chordal_shared.files.reference import MARK, FileError, FileRef, member_ref, refs_in_text
from chordal_shared.model.fields import PRIOR_RESULT
from chordal_shared.store.files import KEY_PATH, FileStore, file_path
from chordal_shared.store.store import Missing, Store


def refs_of(bundle: Bundle) -> set[FileRef]:
    """All that has the shape of a file in the run's values, except in prior results that it did not take."""
    found: set[FileRef] = set()
    with reading(RECORDS):
        for record in bundle.lines(RECORDS, RecordLine):
            if MARK in (text := bytes(record.value)) and not record.field.startswith(PRIOR_RESULT):
                found.update(refs_in_text(text))
    for line in bundle.lines(VALUES, ValueLine):
        with reading(VALUES), suppress(Missing, Refused):  # 0.1.0 could list a note as a value.
            found.update(refs_in_text(value_text(bundle, line)))
    return found


def genuine_among(refs: Iterable[FileRef], store: Store | None) -> list[FileRef]:
    """Those that were made with the store's key, by name. Unlike `FileStore.key`, it makes no key."""
    refs = sorted(refs, key=lambda ref: (ref.name, ref.digest, ref.place or ""))
    if not (refs and store and store.exists(KEY_PATH)):
        return []
    return list(filter(FileStore(store).is_genuine, refs))


def contents_of(refs: Iterable[FileRef], files: FileStore) -> dict[str, FileRef]:
    """What the store has for these, by digest: each file, and each folder's listing and members.

    Raises `FileError` if a listing cannot be read.
    """
    found: dict[str, FileRef] = {}
    for ref in refs:
        if ref.place is None and not (ref.digest in found and found[ref.digest].folder >= ref.folder):
            found[ref.digest] = ref
            for member in files.members(ref) if ref.folder else ():
                if member.digest:
                    found.setdefault(member.digest, member_ref(ref, member))
    return found


def listing_in(bundles: Iterable[Bundle], digest: str) -> bytes:
    """A folder's listing, from the store of one of the bundles, or from one that is an export."""
    for bundle in bundles:
        if (name := stored_name(digest)) in bundle.manifest.files:
            return b"".join(bundle.chunks(name))
        if bundle.store is not None and bundle.store.exists(file_path(digest)):
            return bundle.store.read(file_path(digest))
    raise Missing(f"the listing {digest} has not been kept")


def faults_of(refs: list[FileRef], files: FileStore) -> Iterator[tuple[FileRef, FileError]]:
    """Reads each stored content once, and looks at each outside file. Yields those that are not right."""

    def fault_of(ref: FileRef) -> FileError | None:
        try:
            files.verify(ref)
        except FileError as error:
            return error
        return None

    distinct = list({(ref.digest, ref.place, ref.folder): ref for ref in refs}.values())
    errors = streams.for_each(fault_of, distinct, waits=any(map(files.is_remote, distinct)))
    return ((ref, error) for ref, error in zip(distinct, errors, strict=True) if error)
