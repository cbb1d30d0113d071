"""What counts as proof that a slot is gone, and what a fault of the witness folder may not disturb."""

import fcntl
import os
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import msgspec
import psutil
import pytest
from msgspec.structs import replace

from chordal.maintenance.heartbeat import read_heartbeats
from chordal.witness import processes
from chordal.witness.deaths import LockOwner, Witness, folder_of
from chordal.witness.processes import Location
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.settings import Settings
from support.cli import COMMAND, chordal
from support.faults import LEASE, ended, events, frozen, name_of, outlast, verdicts
from support.servers import RedisServer, require, wait_until

HIDING = Path(__file__).with_name("steps_that_hide.py")
WORKER, SLOT = "host:7-aaaa", "host:7-aaaa:9-bbbb"
AS_ON_NFS = """
import errno, fcntl, os
flock = fcntl.flock
def as_on_nfs(file, kind):
    if kind & fcntl.LOCK_EX and fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Bad file descriptor")
    flock(file, kind)
fcntl.flock = as_on_nfs
"""


def unshare(*options):
    command = [require("unshare"), "--map-root-user", *options]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("this kernel lets no user make namespaces")
    return command


def in_a_container():
    return unshare("--pid", "--fork", "--mount-proc")


def start(fleet, wrapper, *arguments, wait=True):
    process = fleet._start(arguments[0], [*wrapper, *COMMAND, *arguments], {})
    if wait:
        fleet.wait_for(process)
    return process


def customized(folder, source):
    (site := folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(source)
    return {"PYTHONPATH": str(site)}


@pytest.mark.parametrize("whole_worker", [False, True])
def test_a_child_that_sheds_its_lock_and_environment_keeps_its_attempt_open(fleet, whole_worker):
    worker = fleet.start_worker(steps=[HIDING], wait=False)
    start(fleet, in_a_container(), "reconciler")
    fleet.wait_for(worker)
    run = fleet.pay("by a hidden child")
    fleet.callback(fleet.bank.open_gate, run)
    (slot,) = fleet.at_gate(run)
    if whole_worker:
        worker.kill()
        wait_until(lambda: events(run, "lost"), "the lease to lapse")
        fleet.start_worker(steps=[HIDING])
    else:
        os.kill(slot, signal.SIGKILL)
    assert (run.wait(30).outcome, set(verdicts(run))) == ("held", {"absent"})
    fleet.bank.open_gate(run)
    assert (ended(run).outcome, fleet.bank.paid(run)) == ("succeeded", ["pay"])
    wait_until(lambda: fleet.call("EXISTS", fleet.keys.gone(events(run, "lost")[0]["slot"])), "the verdict")


def test_another_container_gives_its_verdict_only_when_the_worker_has_ended(fleet):
    arguments = "worker", "-c1", f"--steps={HIDING}"
    first = start(fleet, in_a_container(), *arguments)
    run = fleet.pay("by a hidden child")
    fleet.callback(fleet.bank.open_gate, run)
    fleet.at_gate(run)
    (main,) = psutil.Process(first.process.pid).children()
    (slot,) = (child for child in main.children() if child.children())
    with frozen(-first.process.pid):
        slot.kill()
        start(fleet, in_a_container(), *arguments)
        assert (run.wait(30).outcome, set(verdicts(run))) == ("held", {"absent"})
        first.kill()
    wait_until(lambda: "absent final" in verdicts(run), "the verdict")
    fleet.bank.open_gate(run)
    assert (ended(run).outcome, fleet.bank.paid(run)) == ("succeeded", ["pay"])


def test_a_proc_that_hides_processes_is_noticed():
    script = 'mount -t proc -o hidepid=2 proc /proc && exec setpriv --bounding-set=-all "$@"'
    code = (
        "from chordal.witness.processes import *; print(why_processes_are_hidden(), search_for([]).complete)"
    )
    command = [*in_a_container(), "sh", "-c", script, "sh", sys.executable, "-c", code]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert said == "/proc is mounted with hidepid=invisible False\n"


@pytest.mark.parametrize("command", ["worker", "reconciler"])
def test_a_folder_whose_locks_keep_nobody_out_is_refused(fleet, command):
    granting = customized(fleet.folder, "import fcntl\nfcntl.flock = lambda *_: None\n")
    result = chordal(command, fleet=fleet, env=granting)
    assert result.status and "Traceback" not in result.err
    assert f"CHORDAL_WITNESS: cannot keep lock files in {fleet.settings.witness}: its file" in result.err


def test_a_living_slot_is_not_gone_for_a_witness_that_gets_its_lock(shared, monkeypatch):
    run = shared.pay("settled", before="gate")
    with frozen(-os.getpgid(*shared.at_gate(run))), monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", lambda *_: None)
        assert Witness(shared.client.engine.ledger).report() == []
    shared.bank.open_gate(run)
    assert (ended(run).outcome, shared.bank.paid(run)) == ("succeeded", ["pay"])


def test_a_worker_serves_and_witnesses_where_only_a_writable_file_can_be_locked(fleet):
    fleet.start_worker(**customized(fleet.folder, AS_ON_NFS))
    run = fleet.pay("patient", before="die")
    assert (ended(run).outcome, fleet.bank.paid(run)) == ("succeeded", ["pay"])


def test_a_worker_stays_healthy_when_its_folder_is_cleaned_and_its_death_is_still_seen(fleet):
    worker = fleet.start_worker(slots=2)
    runs = [fleet.pay("plain", before="gate with the GIL"), fleet.pay("patient", before="gate")]
    for run in runs:
        fleet.at_gate(run)
    shutil.move(fleet.settings.witness, fleet.folder / "cleaned")
    shutil.rmtree(fleet.folder / "cleaned")
    outlast(fleet, 2 * LEASE)
    assert [process.healthy for process in read_heartbeats(fleet.settings)] == [True]
    fleet.bank.open_gate(runs[0])
    assert (ended(runs[0]).outcome, [events(run, "lost") for run in runs]) == ("succeeded", [[], []])
    worker.kill()
    fleet.start_worker()
    assert (ended(runs[1]).outcome, fleet.bank.paid(runs[1])) == ("succeeded", ["pay"])


def test_a_full_disk_is_named_at_start_and_does_not_stop_a_worker_that_is_running(fleet):
    (folder := Path(fleet.settings.witness)).mkdir()
    mount = f'mount -t tmpfs -o size=64k disk "{folder}"'
    fill = f'{mount} && ! head -c 99999 /dev/zero 2>/dev/null >"{folder}/filler"'
    on_full_disk, on_small_disk = (
        [*unshare("--mount"), "sh", "-c", f'{s} && exec "$@"', "sh"] for s in (fill, mount)
    )
    refused = start(fleet, on_full_disk, "worker", wait=False)
    worker = start(fleet, on_small_disk, "worker", "-c1", f"--steps={fleet.steps[0]}")
    assert refused.process.wait(60) == 2
    assert f"cannot keep lock files in {folder}: No space left on device" in refused.log.read_text()

    seen_by_worker = Path(f"/proc/{worker.process.pid}/root{folder}")
    with pytest.raises(OSError, match="No space"):
        (seen_by_worker / "filler").write_bytes(bytes(99_999))
    run = fleet.pay("patient", before="die")
    assert (ended(run).outcome, fleet.bank.paid(run)) == ("succeeded", ["pay"])
    assert "No space left on device" in worker.log.read_text()
    (seen_by_worker / "filler").unlink()
    wait_until(lambda: list(seen_by_worker.glob(f"*/{name_of(worker)}:*")), "the slot's file")


@pytest.fixture(scope="module")
def server():
    with RedisServer() as server:
        yield server


class Scene:
    """A witness in a container, and the unlocked files of a slot and its worker."""

    def __init__(self, ledger):
        self.ledger, self.folder = ledger, folder_of(ledger)
        self.folder.mkdir()
        self.place = Location("boot", "pid:[1]", local_disk=True, marks=True)

    def leave(self, name, pid=1, started=None, ends_container=False, copied=False, **place):
        (path := self.folder / name).touch()
        owner = LockOwner(replace(self.place, **place), started, path.stat().st_ino + copied, ends_container)
        path.write_bytes(struct.pack("=q41x", pid) + msgspec.json.encode(owner))

    def beat(self):
        self.ledger.connection.call("ZADD", self.ledger.keys.workers_seen, self.ledger.now() + 60, WORKER)

    def is_gone(self):
        witness = Witness(self.ledger)
        witness._place = self.place
        return witness.report() == [SLOT]


@pytest.fixture
def scene(server, tmp_path):
    return Scene(Ledger.open(Settings(url=server.url, witness=str(tmp_path), namespace=os.urandom(4).hex())))


def test_a_living_pid_is_a_veto_unless_another_process_has_taken_it(scene):
    scene.leave(SLOT, pid=os.getpid(), started=processes.start_of(os.getpid()))
    assert not scene.is_gone()
    scene.leave(SLOT, pid=os.getpid(), started="0")
    assert scene.is_gone()


def test_a_witness_that_cannot_examine_every_process_gives_no_verdict(scene, monkeypatch):
    scene.leave(SLOT)
    monkeypatch.setattr(processes, "why_processes_are_hidden", lambda: "/proc cannot be read")
    assert not scene.is_gone()


@pytest.mark.parametrize(
    ("here", "there", "heartbeat", "gone"),
    [
        (True, True, False, True),
        (True, True, True, False),
        (True, False, False, False),
        (False, True, False, False),
    ],
)
def test_another_kernels_slot_is_gone_only_if_this_host_has_restarted(scene, here, there, heartbeat, gone):
    scene.place = replace(scene.place, local_disk=here)
    scene.leave(SLOT, boot="another", local_disk=there)
    scene.leave(WORKER, boot="another", local_disk=there, ends_container=True)
    if heartbeat:
        scene.beat()
    assert scene.is_gone() == gone


@pytest.mark.parametrize("doubt", [None, "heartbeat", "missing", "copied", "container lives on"])
def test_another_containers_slot_is_gone_only_if_that_container_has_ended(scene, doubt):
    scene.leave(SLOT, namespace="pid:[2]")
    if doubt != "missing":
        ends = doubt != "container lives on"
        scene.leave(WORKER, namespace="pid:[2]", ends_container=ends, copied=doubt == "copied")
    if doubt == "heartbeat":
        scene.beat()
    assert scene.is_gone() == (doubt is None)


@pytest.mark.parametrize("content", [b"", bytes(20), bytes(49) + b'{"pla'])
def test_a_damaged_file_proves_nothing(scene, content):
    (scene.folder / SLOT).write_bytes(content)
    assert not scene.is_gone()


def test_a_file_that_names_no_place_is_believed_once_its_workers_heartbeat_has_stopped(scene):
    (scene.folder / SLOT).write_bytes(struct.pack("=qdqdq?d", 9, 0, 0, 0, 1, True, 0))
    scene.beat()
    assert not scene.is_gone()
    scene.ledger.connection.call("DEL", scene.ledger.keys.workers_seen)
    assert scene.is_gone()
