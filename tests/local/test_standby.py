"""The worker that a local command forks from itself."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.cli import chordal, finished, started
from support.servers import wait_until
from support.shop import processes_in

FLOW = """
import os, sys, time
from contextlib import suppress
from pathlib import Path
import psutil
from chordal import step, workflow

with open("imports", "a") as file:
    print(os.getpid(), file=file)

@step
def look(number: int, together: int) -> dict:
    held = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            held.append(descriptor.readlink().name)
    Path(f"began-{number}").touch()
    while len(list(Path().glob("began-*"))) < together:
        time.sleep(0.01)
    own = {"pid": os.getpid(), "session": os.getsid(0), "others": len(psutil.Process().parent().children())}
    return own | {"held": held, "path": sys.path, "argv": sys.argv}

@workflow
def wide(numbers: list[int], together: int = 1) -> list[dict]:
    return look.map(numbers, together=together)
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


def test_the_worker_starts_once_and_keeps_nothing_of_the_commands(tmp_path):
    (tmp_path / "flow.py").write_text(FLOW)
    script = Path(sys.executable).with_name("chordal")
    command = [script, "run", "flow.py", "--input=numbers=[1]", "--json"]
    with (tmp_path / "inherited").open("w") as inherited:
        printed = subprocess.check_output(command, cwd=tmp_path, pass_fds=[inherited.fileno()], timeout=120)
    (seen,) = json.loads(printed)["outputs"]["result"]
    assert not {"inherited", "users.lock"} & set(seen["held"])
    assert seen["session"] != os.getsid(0) and str(script.parent) not in seen["path"]
    assert "--json" not in seen["argv"]
    assert seen["others"] < 8
    assert len((tmp_path / "imports").read_text().split()) == 2  # The command, and the worker.
    assert not processes_in(tmp_path)


@pytest.mark.long
@pytest.mark.parametrize(("method", "slots"), [("fork", 12), ("spawn", 3)])
def test_slots_are_started_as_steps_need_them_up_to_the_concurrency(tmp_path, method, slots):
    (tmp_path / "flow.py").write_text(FLOW)
    inputs = f"--input=numbers={list(range(slots + 2))}", f"--input=together={slots}"
    options = {"cwd": tmp_path, "env": {"CHORDAL_START_METHOD": method}, "expect": 0}
    result = chordal("run", "flow.py", *inputs, f"-c{slots}", "--json", **options).json["outputs"]["result"]
    assert len({seen["pid"] for seen in result}) == slots


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_command_that_ends_before_it_needs_a_worker_leaves_no_process(tmp_path, number):
    (tmp_path / "flow.py").write_text("import time\nopen('importing', 'w').close()\ntime.sleep(100)")
    with started("run", "flow.py", cwd=tmp_path) as process:
        wait_until((tmp_path / "importing").exists)
        assert len(processes_in(tmp_path)) == 2
        process.send_signal(number)
        assert "Traceback" not in finished(process).err
    wait_until(lambda: not processes_in(tmp_path), "the standby to end")


def test_a_command_whose_standard_streams_are_closed_still_gets_a_worker(tmp_path):
    (tmp_path / "flow.py").write_text(FLOW)
    script = Path(sys.executable).with_name("chordal")
    command = ["sh", "-c", '"$0" run flow.py "--input=numbers=[1]" <&- >&- 2>&-', script]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
    assert (tmp_path / "began-1").exists()


def test_a_fork_closes_the_open_descriptors_whatever_the_limit():
    program = """
import os, resource
from chordal.local.forking import Fork
kept, _ = os.dup2(2, 100), os.dup2(2, 101)
resource.setrlimit(resource.RLIMIT_NOFILE, (50, 50))
Fork("test", lambda: print(*sorted(map(int, os.listdir("/proc/self/fd")))) or 0, [kept]).wait()
"""
    listed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120)
    assert listed.split() == ["0", "1", "2", "3", "100"]  # The listing has 3.
