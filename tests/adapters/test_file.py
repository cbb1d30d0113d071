import errno
import os
import random
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from chordal_shared import identities
from chordal_shared.errors import StepError
from chordal_shared.steps.definition import step
from chordal_workers.adapters import file
from chordal_workers.adapters.file.publication import Barred, Publication
from support.operations import Operation, refusal
from support.performing import outputs_of

SIGNALLED_AT_LINK = """
import os, pathlib, signal, sys
from chordal_workers.adapters.file.publication import Publication

target, key, when, name = sys.argv[1:]
real_link = os.link

def link(*paths):
    if when == "after":
        real_link(*paths)
    os.kill(os.getpid(), getattr(signal, name))
    if when == "before":
        real_link(*paths)

os.link = link
Publication(pathlib.Path(target), key).create(1, b"total: 5", lambda: None)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my répôrts").mkdir()
    return tmp_path / "my répôrts"


def operation(folder, path="out/{day}.txt", seed="seed", **inputs):
    inputs = inputs or {"day": "monday", "content": "total: 5"}
    return Operation(file.file_step, folder.as_uri(), {"path": path}, inputs, seed=seed)


def old_attempt(write, when, signal_name):
    command = [sys.executable, "-c", SIGNALLED_AT_LINK, write.target, write.key, when, signal_name]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def test_a_file_is_written_once_and_recognised_afterwards(folder):
    write, target = operation(folder), folder / "out" / "monday.txt"
    expected = {"path": str(target), "digest": identities.digest(b"total: 5"), "size": 8}
    assert (
        outputs_of(write.attempt(1)) == outputs_of(write.attempt(2)) == outputs_of(write.probe(2)) == expected
    )
    assert (target.read_bytes(), target.stat().st_nlink) == (b"total: 5", 1)
    assert (write.contract.guarantee, write.contract.fences, write.target) == (
        "reconciled",
        True,
        str(target),
    )


def test_a_file_that_its_reader_took_away_is_not_written_again(folder):
    write = operation(folder)
    write.attempt(1)
    os.unlink(write.target)
    assert (write.probe(1).ending, write.attempt(2).ending) == ("committed", "returned")
    assert not os.path.exists(write.target)


@pytest.mark.parametrize("take", [os.unlink, lambda path: shutil.rmtree(os.path.dirname(path))])
def test_a_file_that_was_taken_before_its_receipt_is_not_called_absent(folder, take):
    write = operation(folder)
    write.about_to_commit()
    with old_attempt(write, "after", "SIGKILL") as process:
        process.wait()
    take(write.target)
    assert [write.probe(1).ending, write.probe(2).ending] == ["indeterminate"] * 2


def test_an_attempt_that_was_given_up_publishes_nothing(folder):
    def given_up():
        raise StepError("given up")

    write = operation(folder)
    write.about_to_commit = given_up
    refusal(write.attempt())
    assert [path for path in folder.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("number", [errno.EPERM, errno.EOPNOTSUPP])
def test_a_file_system_without_hard_links_is_named(folder, monkeypatch, number):
    def link(part, target):
        raise OSError(number, os.strerror(number), part, None, target)

    monkeypatch.setattr(os, "link", link)
    assert "no hard links" in refusal(operation(folder).attempt())


def test_the_same_bytes_from_someone_else_are_not_ours(folder):
    operation(folder, seed="someone else").attempt()
    write = operation(folder)
    assert "did not write it" in refusal(write.attempt())
    assert write.probe().ending == "conflicting"
    assert list(folder.rglob("*.part")) == []


@pytest.mark.parametrize("probed", [True, False])
@pytest.mark.parametrize(("when", "verdict"), [("before", "absent"), ("after", "committed")])
def test_a_killed_attempt_is_settled(folder, when, verdict, probed):
    write = operation(folder)
    with old_attempt(write, when, "SIGKILL") as process:
        assert process.wait() == -signal.SIGKILL
    if probed:
        assert write.probe(1).ending == verdict
    assert write.attempt(2).ending == "returned"
    assert (folder / "out" / "monday.txt").read_text() == "total: 5"
    assert list(folder.rglob("*.part")) == []


@pytest.mark.parametrize(("when", "verdict"), [("before", "absent"), ("after", "committed")])
def test_a_frozen_attempt_wakes_to_what_the_probe_said(folder, when, verdict):
    write = operation(folder)
    with old_attempt(write, when, "SIGSTOP") as process:
        os.waitpid(process.pid, os.WUNTRACED)
        found = write.probe(1).ending
        process.send_signal(signal.SIGCONT)
        barred = "Barred" in process.stderr.read()
    assert (found, barred, os.path.exists(write.target)) == (verdict, when == "before", when == "after")


def test_an_attempt_that_starts_after_its_probe_is_barred(folder):
    write = operation(folder)
    assert write.probe(2).ending == "absent"
    assert "barred" in refusal(write.attempt(1)) and "barred" in refusal(write.attempt(2))
    assert write.attempt(3).ending == "returned"


def test_a_probe_that_races_an_attempt_always_agrees_with_it(folder):
    rng = random.Random(4)
    with ThreadPoolExecutor(1) as pool:
        for number in range(150):
            publication = Publication(folder / str(number), f"key{number}")
            attempt = pool.submit(publication.create, 1, b"x", lambda: None)
            for _ in range(rng.randrange(400)):
                os.stat(folder)
            published = publication.bar(1)
            error = attempt.exception()
            assert published == (error is None) == publication.target.exists()
            assert published or isinstance(error, Barred)


def test_of_racing_writers_one_wins(folder):
    writes = [operation(folder, "shared", seed=str(number), content=str(number)) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(write.run_bare) for write in writes]
    winners = [str(number) for number, future in enumerate(futures) if future.exception() is None]
    assert winners == [(folder / "shared").read_text()]


def test_a_full_disk_leaves_nothing(folder, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("chordal_workers.adapters.file.publication.sync_file", full)
    assert "No space left" in refusal(operation(folder).attempt())
    assert [path for path in folder.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("name", ["..", ".", "../x", "a/b", "a\\b", "", "a\0", ".chordal", "link", "n" * 300])
def test_no_value_leads_out_of_its_place(folder, name):
    outside = folder.parent / "outside"
    outside.mkdir()
    (folder / "link").symlink_to(outside)
    refusal(operation(folder, "{name}/file", name=name, content="x").attempt())
    assert [path for path in folder.parent.rglob("*") if path.is_file()] == []


def test_a_missing_folder_is_not_taken_for_an_empty_one(folder):
    write = operation(folder / "unmounted")
    assert "does not exist" in refusal(write.attempt())
    assert write.probe().ending == "indeterminate"


def test_a_step_can_write_bytes_and_json(folder):
    @step("test.export")
    def export(ctx):
        file.write(ctx, "index", "index.json", {"b": 1, "a": None})
        return {"size": file.write(ctx, "scan", "{n}.bin", b"\xff\0", values={"n": 7}).size}

    assert outputs_of(Operation(export, folder.as_uri(), {}).attempt()) == {"size": 2}
    assert (folder / "7.bin").read_bytes() == b"\xff\0"
    assert (folder / "index.json").read_text() == '{"a":null,"b":1}'
