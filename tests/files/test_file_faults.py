"""A kill or a full disk, at each system call by which a file is fetched, stored, copied or promoted."""

import errno
import itertools
import os
import signal
import sys
import tempfile

import pytest

from chordal import Folder
from chordal.evidence.publication import FolderPublication, checked_chunks, publish_file
from chordal_shared import identities
from chordal_shared.errors import ChordalError
from chordal_shared.files import scratch, streams
from chordal_shared.files.reference import refs_in
from chordal_shared.steps import workspace
from chordal_shared.store import file_cache
from chordal_shared.store.files import FILES, FileStore
from chordal_shared.store.store import Store

SMALL, LARGE = b"s" * 10, b"l" * 30
NEED_ROOM = {"mkdir", "link", "symlink", "rename", "replace", "write", "flush"}
CHANGE_THE_DISK = NEED_ROOM | {"open", "unlink", "rmdir", "chmod", "utime", "flock"}


class Host:
    def __init__(self, folder):
        self.folder, self.out = folder, folder / "out"
        for name in ("tmp", "given", "out"):
            (folder / name).mkdir(parents=True)
        tempfile.tempdir = str(folder / "tmp")
        self.files, self.cache = (
            FileStore(Store(str(folder / "store"))),
            file_cache.FileCache("test", 1 << 20),
        )
        (folder / "given/small").write_bytes(SMALL)
        (folder / "given/large").write_bytes(LARGE)
        self.given = self.files.put(str(folder / "given"), "given", folder=True)
        self.large = self.files.put(str(folder / "given/large"), "large", folder=False)

    def step(self):
        """Reads a folder. One of its outputs moves into the store, and the other has to be copied."""
        space = workspace.Workspace(lambda: self.files, self.cache)
        try:
            given, made = space.restore(self.given.to_json()), os.path.join(space.folder, "made")
            os.mkdir(made)
            for name, content in (("small", SMALL), ("large", LARGE)):
                assert (given / name).read_bytes() == content
                with open(os.path.join(made, name), "wb") as file:
                    file.write(content.upper())
            os.link(os.path.join(made, "large"), os.path.join(space.folder, "second name"))
            refs = list(refs_in(space.settle(Folder(made).to_json(), is_last=True)))
        finally:
            space.close()
        self.files.verify(*refs)

    def copy(self):
        workspace.Workspace(lambda: self.files).restore(self.large.to_json()).copy_to(self.out)

    def promote_file(self):
        publish_file(checked_chunks(self.large, self.files), str(self.out / "large"), False)

    def promote_folder(self):
        FolderPublication([("", self.given)], self.files, str(self.out / "all")).publish(False, set())

    def check_that_no_file_is_partial(self):
        for path in self.files.store.list(FILES):
            assert identities.digest(self.files.store.read(path)).endswith(path.rpartition("/")[2])
        if (self.out / "large").exists():
            assert (self.out / "large").read_bytes() == LARGE
        if (self.out / "all").exists():
            assert Folder(self.out / "all").digest == self.given.digest

    def litter(self):
        patterns = ("tmp/chordal-*-????????/*", "out/**/.*", "store/**/.*")
        return [path for pattern in patterns for path in self.folder.glob(pattern)]


@pytest.fixture(autouse=True)
def small_and_quick(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    for module in (workspace, file_cache):
        monkeypatch.setattr(module, "LARGE", 20)
    monkeypatch.setattr(streams, "CHUNK", 16)
    monkeypatch.setattr(streams, "for_each", lambda action, items, waits: list(map(action, items)))
    monkeypatch.setattr(os, "fsync", os.fstat)


def at_call(number, names, fault):
    """Calls `fault` just before that one of the system calls with these names."""
    calls = itertools.count()

    def watch(_frame, event, function):
        is_one = event == "c_call" and function.__name__ in names and type(function.__self__) is not str
        if is_one and next(calls) == number:
            fault()

    sys.setprofile(watch)


def in_child(action):
    """Whether it was killed."""
    if not (child := os.fork()):
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


ACTIONS = pytest.mark.parametrize("action", [Host.step, Host.copy, Host.promote_file, Host.promote_folder])


@ACTIONS
def test_a_kill_at_any_point_leaves_no_partial_file_and_the_next_try_leaves_no_litter(tmp_path, action):
    for point in itertools.count():
        host = Host(tmp_path / str(point))

        def dying(point=point, host=host):
            at_call(point, CHANGE_THE_DISK, lambda: os.kill(os.getpid(), signal.SIGKILL))
            action(host)

        if not in_child(dying):
            break
        host.check_that_no_file_is_partial()
        action(host)
        assert host.litter() == [], point
    assert point > 5


@ACTIONS
def test_a_full_disk_at_any_point_leaves_no_partial_file_and_no_litter(tmp_path, action):
    faults = []

    def no_room():
        faults.append(True)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for point in itertools.count():
        host = Host(tmp_path / str(point))
        at_call(point, NEED_ROOM, no_room)
        try:
            action(host)
        except (ChordalError, OSError) as error:
            assert "No space left" in str(error)
        finally:
            sys.setprofile(None)
        if len(faults) == point:
            break
        host.check_that_no_file_is_partial()
        assert host.litter() == [], point
        action(host)
    assert point > 2


def test_an_output_is_copied_if_the_store_is_another_mount_of_its_disk(tmp_path, monkeypatch):
    host, link = Host(tmp_path), os.link

    def within_a_mount(source, target, **options):
        if options and "/tmp/chordal-" in source.removeprefix(str(tmp_path.parent)):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        link(source, target, **options)

    monkeypatch.setattr(os, "link", within_a_mount)
    host.step()


def test_a_living_process_s_folder_and_another_host_s_stay(tmp_path):
    host = Host(tmp_path)
    (elsewhere := tmp_path / "tmp/chordal-0123456789ab-abcdefgh").mkdir()
    with scratch.scratch_folder() as mine, scratch.drafts_in(host.out) as drafts:
        in_child(lambda: (scratch.remove_abandoned(), scratch.remove_abandoned(str(host.out))))
        assert all(map(os.path.isdir, (mine, drafts, elsewhere)))
