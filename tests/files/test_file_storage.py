"""Remembered digests, the store's files and a host's cache."""

import os
import resource
import tempfile
import time

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from chordal import File, Folder
from chordal_shared.files import places, streams
from chordal_shared.files.reference import FileError, as_ref
from chordal_shared.steps.workspace import Workspace
from chordal_shared.store.file_cache import LARGE, FileCache
from chordal_shared.store.files import FileStore, file_path
from chordal_shared.store.store import Store
from support.servers import wait_until


@pytest.fixture
def store(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return FileStore(Store(str(tmp_path / "store")))


def kept(workspace, content):
    with open(path := os.path.join(workspace.folder, "made"), "wb") as file:
        file.write(content)
    return as_ref(workspace.settle(File(path).to_json(), is_last=True))


def test_a_file_is_hashed_again_only_if_it_may_have_changed(tmp_path, monkeypatch):
    reads, measure = [], streams.measure_file
    monkeypatch.setattr(streams, "measure_file", lambda path: reads.append(path) or measure(path))
    (path := tmp_path / "data").write_text("one")
    with monkeypatch.context() as frozen:
        frozen.setattr(time, "time", lambda: path.stat().st_ctime)
        assert File(path).digest == File(path).digest
    assert len(reads) == 2
    wait_until(lambda: time.time() > path.stat().st_ctime + 0.1)
    before, times = {File(path).digest for _ in range(3)}, path.stat()
    assert len(reads) == 3
    path.write_text("two")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert File(path).digest not in before


def test_an_output_moves_and_a_large_input_is_linked(store, tmp_path):
    cache = FileCache("test", 4 * LARGE)
    maker, first, second = (Workspace(lambda: store, cache) for _ in range(3))
    ref = kept(maker, b"a" * (LARGE + 1))
    stored = tmp_path / "store" / file_path(ref.digest)
    assert stored.samefile(os.path.join(maker.folder, "made"))
    assert os.path.samefile(first.path_of(ref), second.path_of(ref))
    assert not stored.samefile(first.path_of(ref))


def test_the_cache_keeps_to_its_limit_and_mends_itself(store, tmp_path):
    cache, fetched = FileCache("test", 100_000), []
    refs = [kept(Workspace(lambda: store), bytes([number]) * 10_000) for number in range(30)]

    def fetch(ref):
        target = tmp_path / os.urandom(8).hex()
        cache.fetch(ref, str(target), lambda *both: fetched.append(ref) or store.copy_to(*both))
        return target.read_bytes()

    for ref in (*refs, refs[-1]):
        fetch(ref)
    entries = list(tmp_path.glob("tmp/chordal-files-*/test/*"))
    assert (fetched, 0 < len(entries) <= 10) == (refs, True)
    for entry in entries:
        entry.write_bytes(b"damaged")
    assert fetch(refs[-1]) == bytes([29]) * 10_000


def test_a_damaged_or_missing_file_is_not_given_out(store, tmp_path):
    ref = kept(Workspace(lambda: store), b"whole")
    stored = tmp_path / "store" / file_path(ref.digest)
    for spoil, problem in ((lambda: stored.write_text("wh"), "is damaged"), (stored.unlink, "has gone")):
        spoil()
        with pytest.raises(FileError, match=problem):
            Workspace(lambda: store).path_of(ref)
        assert kept(Workspace(lambda: store), b"whole") == ref
        store.verify(ref)


def test_a_write_that_runs_out_of_room_leaves_nothing(store, tmp_path):
    (source := tmp_path / "source").write_bytes(b"a" * (9 << 20))
    assert store.key
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, limits[1]))
    try:
        with pytest.raises(FileError, match="too large") as raised:
            store.put(str(source), "source", folder=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.failure.error_class == "transient"
    assert (store.store.list("blobs"), list(store.store.unfinished())) == ([], [])


def test_what_cannot_be_a_folder_is_named(tmp_path):
    (inner := tmp_path / "outer" / "inner").mkdir(parents=True)
    for make, problem in (
        (lambda path: path.symlink_to(tmp_path / "outer"), "Too many levels"),
        (lambda path: path.symlink_to("/nowhere"), "odd: it does not exist"),
        (os.mkfifo, "odd: it is not a regular file"),
    ):
        make(inner / "odd")
        with pytest.raises(FileError, match=problem):
            places.members(str(inner))
        (inner / "odd").unlink()
    assert Folder(inner).size == 0


def test_a_short_outage_of_a_remote_store_is_waited_out(tmp_path, monkeypatch):
    failures, put_file = [ConnectionError("away")] * 3, MemoryFileSystem.put_file

    def flaky(*arguments, **options):
        if failures:
            raise failures.pop()
        put_file(*arguments, **options)

    remote = Store(f"memory://{tmp_path.name}")
    assert FileStore(remote).key
    monkeypatch.setattr(MemoryFileSystem, "put_file", flaky)
    with pytest.raises(FileError, match="away"):
        kept(Workspace(lambda: FileStore(remote)), b"whole")
    workspace = Workspace(lambda: FileStore(remote, patience=2))
    assert File(workspace.path_of(kept(workspace, b"whole"))).read_text() == "whole"
