import fcntl
import json
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import redis

from chordal import Client
from chordal.local import installation
from chordal.local.stack import LocalStack
from chordal_shared.errors import ChordalError, Unavailable
from chordal_shared.settings import Settings
from support.servers import require, wait_until

# Stands in for the worker, so that each test chooses how it behaves by naming a "step module".
WORKER = """
import json, os, signal, subprocess, sys, time
behaviour = sys.argv[2]
if behaviour == "broken":
    print("cannot import the step module 'broken'", file=sys.stderr)
    sys.exit(2)

def drain(*_):
    import redis
    redis.Redis.from_url(os.environ["CHORDAL_URL"]).set("drained", 1)
    os._exit(0)

signal.signal(signal.SIGTERM, signal.SIG_IGN if behaviour == "stubborn" else drain)
children = [subprocess.Popen(["sleep", "100"], process_group=0)]
if behaviour == "stubborn":
    children.append(subprocess.Popen(["sleep", "100"], start_new_session=True))
print("noise")
with open("ready.tmp", "w") as file:
    json.dump({"pid": os.getpid(), "argv": sys.argv[1:], "local": os.environ["CHORDAL_LOCAL"]}, file)
os.rename("ready.tmp", "ready")
time.sleep(100)
"""

COMMAND = """
import sys, redis
from chordal.local.stack import LocalStack
from chordal_shared.settings import Settings
with LocalStack(Settings(home=sys.argv[1])) as stack:
    if sys.argv[2:]:
        stack.start_workers(sys.argv[2:], 1)
    client = redis.Redis.from_url(stack.settings.url)
    print(client.incr("joined"), client.info()["process_id"], flush=True)
    sys.stdin.read()
    stack.check()
"""


@pytest.fixture
def settings(tmp_path, monkeypatch):
    require("redis-server")
    package = tmp_path / "stand-in" / "chordal_workers"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "__main__.py").write_text(WORKER)
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    monkeypatch.chdir(tmp_path)
    return Settings(home=str(tmp_path / "home"))


@pytest.fixture
def command(settings):
    started = []

    def start(*steps):
        arguments = [sys.executable, "-c", COMMAND, settings.home, *steps]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(arguments, text=True, start_new_session=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def connect(stack):
    return redis.Redis.from_url(stack.settings.url)


def server_of(stack):
    return psutil.Process(connect(stack).info()["process_id"])


def ready_worker():
    wait_until(Path("ready").exists, "the worker to start")
    return json.loads(Path("ready").read_text())


def descendants(pid=None):
    return psutil.Process(pid).children(recursive=True)


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def test_the_server_is_durable_private_and_off_the_network(settings):
    with LocalStack(settings) as stack:
        config = connect(stack).config_get("appendonly", "appendfsync", "maxmemory-policy", "port")
        socket = Path(stack.settings.url.removeprefix("unix://"))
        assert [stat.S_IMODE(path.stat().st_mode) for path in (socket, socket.parent)] == [0o600, 0o700]
        assert stack.settings.local
        assert stack.settings.store == os.path.join(settings.home, "store")
    assert config == {
        "appendonly": "yes",
        "appendfsync": "always",
        "maxmemory-policy": "noeviction",
        "port": "0",
    }
    assert not socket.exists()


@pytest.mark.parametrize("name", ["with space", "данные#?%20'\"$x", "long" * 50])
def test_data_outlasts_the_server_in_any_home(settings, tmp_path, name):
    settings = Settings(home=str(tmp_path / name))
    with LocalStack(settings) as stack:
        connect(stack).set("kept", "yes")
    with LocalStack(settings) as stack:
        assert connect(stack).get("kept") == b"yes"


def test_a_home_with_a_short_path_holds_its_own_socket(settings):
    with tempfile.TemporaryDirectory(dir="/tmp") as home, LocalStack(Settings(home=home)) as stack:
        assert stack.settings.url == f"unix://{os.path.realpath(home)}/redis/redis.sock"
        assert connect(stack).ping()


def test_leaving_drains_the_workers_and_then_stops_everything(settings, capfd):
    before = set(descendants())
    with LocalStack(settings) as stack:
        stack.start_workers(["polite", "my steps.py"], 3, ["default", "gpu"])
        worker = ready_worker()
        stack.check()
        started = set(descendants()) - before
    assert worker["argv"] == [
        "--steps",
        "polite",
        "--steps",
        "my steps.py",
        "-c",
        "3",
        "-Q",
        "default",
        "-Q",
        "gpu",
    ]
    assert worker["local"] == "true"
    assert len(started) == 5
    assert not alive(started)
    assert capfd.readouterr().out == ""
    with LocalStack(settings) as stack:
        assert connect(stack).get("drained") == b"1"


def test_a_worker_that_will_not_drain_is_killed_with_all_it_started(settings):
    with LocalStack(settings) as stack:
        guard = stack.start_workers(["stubborn"], 1).pid
        ready_worker()
        started = descendants(guard)
        stack.stop_workers(0.1)
        assert len(started) == 3
        wait_until(lambda: not alive(started), "the worker's processes to end")


def test_the_server_lasts_until_its_last_user_leaves(settings, command):
    first = command()
    pid = int(first.stdout.readline().split()[1])
    with LocalStack(settings) as stack:
        first.communicate()
        stack.check()
        server = server_of(stack)
        assert (first.returncode, server.pid) == (0, pid)
    wait_until(lambda: not alive([server]), "the server to end")


def test_commands_that_start_together_share_one_server(command):
    racers = [command() for _ in range(5)]
    counts, pids = zip(*(racer.stdout.readline().split() for racer in racers), strict=True)
    started = [process for racer in racers for process in descendants(racer.pid)]
    assert sorted(counts) == list("12345")
    assert len(set(pids)) == 1
    for racer in racers:
        racer.stdin.close()
    assert [racer.wait() for racer in racers] == [0] * 5
    wait_until(lambda: not alive(started), "the server and its watcher to end")


def test_joining_while_others_leave_never_finds_the_server_gone(settings):
    def visit(_):
        with LocalStack(settings) as stack:
            return connect(stack).incr("visits")

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(visit, range(30))) == list(range(1, 31))


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signalled_command_drains_its_worker_and_leaves_nothing(settings, command, sent):
    process = command("polite")
    process.stdout.readline()
    ready_worker()
    started = descendants(process.pid)
    os.killpg(process.pid, sent)
    wait_until(lambda: not alive(started), "everything to end")
    with LocalStack(settings) as stack:
        assert connect(stack).mget("joined", "drained") == [b"1", b"1"]


def test_a_killed_command_leaves_nothing_even_of_a_stubborn_worker(command):
    process = command("stubborn")
    ready_worker()
    started = descendants(process.pid)
    process.kill()
    assert len(started) == 6
    wait_until(lambda: not alive(started), "everything to end")


def test_a_second_ctrl_c_does_not_wait_for_steps(command):
    process = command("stubborn")
    process.stdout.readline()
    ready_worker()
    started = descendants(process.pid)
    process.send_signal(signal.SIGINT)
    assert "Ctrl-C stops them now" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    process.wait()
    assert not alive(started)


def test_the_home_starts_again_whichever_processes_were_killed(settings, command):
    chance = random.Random(7)
    for count in range(1, 7):
        process = command()
        assert process.stdout.readline().split()[0] == str(count)
        started = descendants(process.pid)
        for victim in [*chance.sample(started, chance.randint(0, len(started))), process]:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
    with LocalStack(settings) as stack:
        assert connect(stack).get("joined") == b"6"
        server = server_of(stack)
    wait_until(lambda: not alive([server]), "the server to end")


def test_a_server_whose_watcher_was_killed_is_still_stopped(settings):
    before = set(descendants())
    with LocalStack(settings) as stack:
        server = server_of(stack)
        (watcher,) = set(descendants()) - before - {server}
        watcher.kill()
        wait_until(lambda: not alive([watcher]), "the watcher to end")
    assert not alive([server])


def test_deleting_a_home_in_use_harms_neither_its_successor_nor_the_clean_up(settings, command):
    old = command()
    server = psutil.Process(int(old.stdout.readline().split()[1]))
    shutil.rmtree(settings.home)
    with LocalStack(settings) as stack:
        old.kill()
        wait_until(lambda: not alive([server]), "the old server to end")
        assert connect(stack).get("joined") is None


@pytest.mark.parametrize(
    "tail",
    [
        b"*3\r\n$3\r\nSET\r\n$4\r\nke",
        b"*1\r\n$5\r\nMULTI\r\n*2\r\n$3\r\nDEL\r\n$4\r\nkept\r\n",
        b"\0" * 10_000,
        b"*3\r\n$3\r\nSE" + b"\0" * 4096,
    ],
    ids=["half a command", "half a transaction", "zeros", "half a command and zeros"],
)
def test_a_torn_log_loses_only_the_write_that_was_never_acknowledged(settings, tail):
    with LocalStack(settings) as stack:
        connect(stack).set("kept", b"\0\0")
    (log,) = Path(settings.home).rglob("*.incr.aof")
    log.write_bytes(log.read_bytes() + tail)
    with LocalStack(settings) as stack:
        assert connect(stack).get("kept") == b"\0\0"


def test_a_log_damaged_in_the_middle_is_refused_and_left_as_it_is(settings):
    with LocalStack(settings) as stack:
        connect(stack).set("kept", 1)
    (log,) = Path(settings.home).rglob("*.incr.aof")
    damaged = b"rubbish\r\n" + log.read_bytes()
    log.write_bytes(damaged)
    with pytest.raises(Unavailable, match="-check-aof"), LocalStack(settings):
        pass
    assert log.read_bytes() == damaged


def test_a_client_that_leaves_spares_the_next_the_replay_of_what_is_gone(settings):
    with Client(settings=settings) as client:
        call = client.engine.ledger.connection.call
        call("SET", "kept", "yes")
        for _ in range(40):
            call("SET", "passing", "x" * 100_000)
        call("DEL", "passing")
        with LocalStack(settings) as stack:  # However slow the machine, the rewrite is not cut short.
            client.close()
            wait_until(lambda: connect(stack).info()["aof_current_size"] < 100_000, "a rewrite")
    with LocalStack(settings) as stack:
        assert connect(stack).get("kept") == b"yes"


def failure_of(stack):
    def failure():
        try:
            stack.check()
        except Unavailable as error:
            return error.message

    return wait_until(failure, "check to fail")


def test_a_worker_that_cannot_start_is_reported_in_its_own_words(settings):
    with LocalStack(settings) as stack:
        stack.start_workers(["broken"], 1)
        assert failure_of(stack) == "the local worker could not start: cannot import the step module 'broken'"


@pytest.mark.parametrize("victim", ["worker", "guard"])
def test_a_killed_worker_is_reported_and_its_children_are_ended(settings, victim):
    with LocalStack(settings) as stack:
        guard = stack.start_workers(["polite"], 1).pid
        pids = {"guard": guard, "worker": ready_worker()["pid"]}
        started = descendants(guard)
        os.kill(pids[victim], signal.SIGKILL)
        assert "was killed by SIGKILL" in failure_of(stack)
        assert not alive(started)


def test_a_killed_server_is_reported(settings):
    with LocalStack(settings) as stack:
        server_of(stack).kill()
        assert "the local Redis has stopped" in failure_of(stack)


@pytest.fixture
def bare_machine(settings, tmp_path, monkeypatch):
    """An empty folder, which is beside Python, on a machine with nothing on PATH."""
    real = require("redis-server")
    folder = tmp_path / "bin"
    folder.mkdir()
    (folder / "python").symlink_to(os.path.realpath(sys.executable))
    monkeypatch.setattr(sys, "executable", str(folder / "python"))
    monkeypatch.setenv("PATH", str(tmp_path / "nowhere"))
    return folder, real


def test_without_a_server_the_error_says_how_to_install_one(settings, bare_machine):
    with pytest.raises(Unavailable) as raised, LocalStack(settings):
        pass
    assert installation.install_line() in raised.value.message


@pytest.mark.parametrize("name", installation.NAMES)
def test_a_server_beside_python_is_found(settings, bare_machine, name):
    folder, real = bare_machine
    (folder / name).symlink_to(real)
    with LocalStack(settings) as stack:
        assert connect(stack).ping()


def test_an_old_server_is_refused_by_version(settings, bare_machine):
    old = bare_machine[0] / "redis-server"
    old.write_text('#!/bin/sh\n[ "$1" = --version ] && echo "Redis server v=6.0.16 sha=0"\n')
    old.chmod(0o755)
    with pytest.raises(Unavailable, match=r"7\.0 or later.* is 6\.0\.16"), LocalStack(settings):
        pass


def test_a_home_that_is_a_file_is_refused(settings):
    Path(settings.home).touch()
    with pytest.raises(Unavailable, match="Set CHORDAL_HOME"), LocalStack(settings):
        pass


def test_a_fleet_is_not_mistaken_for_local_mode():
    with pytest.raises(ChordalError, match=r"redis://:\*\*\*@fleet"):
        LocalStack(Settings(url="redis://:hidden@fleet"))


def test_deleted_lock_files_do_not_bring_a_second_server_onto_the_data(settings):
    with LocalStack(settings) as first:
        server = server_of(first)
        for lock in Path(settings.home, "redis").glob("*.lock"):
            lock.unlink()
        with LocalStack(settings) as second:
            assert server_of(second) == server


def test_a_home_whose_locks_do_not_work_keeps_them_elsewhere(settings, monkeypatch):
    flock, home = fcntl.flock, Path(settings.home)

    def grant_all_in_the_home(file, kind):
        descriptor = file if isinstance(file, int) else file.fileno()
        if not any(os.path.samestat(os.fstat(descriptor), path.stat()) for path in home.rglob("*")):
            flock(file, kind)

    monkeypatch.setattr(fcntl, "flock", grant_all_in_the_home)
    with LocalStack(settings) as first, LocalStack(settings) as second:
        assert server_of(first) == server_of(second)
        witness = Path(first.settings.witness)
        assert not witness.is_relative_to(home) and not list(home.rglob("*.lock"))
    shutil.rmtree(witness.parent)
