import json
import os
import pty
import shutil
import signal
import stat
import sys
import threading
import urllib.request
from contextlib import suppress

import pytest

from chordal import Workflow
from support import watched
from support.cli import chordal, finished, started
from support.receiver import Receiver
from support.servers import free_port, wait_until
from support.shop import STEPS, echoing, one, paying, payment, processes_in, reviewing, saved


def pay_then_gate(folder):
    flow = Workflow("errand")
    flow.task("gate", "shop.gate", inputs={"folder": str(folder)}, after=payment(flow, "shop.pay", folder))
    return saved(flow, folder)


def test_a_new_project_runs_and_leaves_nothing_running(home):
    command = chordal("init", "my project", "--json", cwd=home, expect=0).json["run"].split()[1:]
    project = home / "my project"
    status = chordal(*command, "--id", "first", "--json", cwd=project, expect=0).json
    (sent,) = (project / "outbox").iterdir()
    assert status["outputs"]["result"] == sent.read_text() == "Hello, Ada!"
    assert (status["run"], status["outcome"], status["errors"]) == ("first", "succeeded", [])
    assert status["nodes"] == dict.fromkeys(["inputs", "compose", "send", "outputs"], "SUCCEEDED")
    assert not processes_in(home)
    assert chordal("status", "first", "--json", cwd=project, expect=0).json["outputs"] == status["outputs"]
    assert "exists" in chordal("init", cwd=project, expect=1).err
    assert not processes_in(home)


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_carries_on_under_the_same_id(home, number):
    command = ["run", pay_then_gate(home), "--steps", STEPS, "--id", "my run"]
    with started(*command, cwd=home) as process:
        wait_until((home / "at-gate").exists)
        assert not stat.S_IMODE((home / ".chordal/redis").stat().st_mode) & 0o077
        assert chordal("status", "my run", "--json", cwd=home, expect=0).json["nodes"]["gate"] == "RUNNING"
        process.send_signal(number)
        (home / "open").touch()
        result = finished(process)
    if number == signal.SIGINT:
        assert result.status == 130
        assert "same command" in result.err and "chordal cancel 'my run'" in result.err
        assert "Traceback" not in result.err
    wait_until(lambda: not processes_in(home))
    assert chordal(*command, "--json", cwd=home, expect=0).json["outcome"] == "succeeded"
    assert len((home / "paid").read_text().split()) == 1


@pytest.mark.long
def test_sleeping_branches_overlap_on_whatever_queue(home):
    flow = Workflow("wide")
    for number in range(12):
        queue = "reports" if number % 2 else "default"
        flow.task(f"n{number}", "shop.meet", inputs={"folder": str(home), "count": 12}, queue=queue)
    chordal("run", saved(flow, home), "--steps", STEPS, cwd=home, expect=0)


@pytest.mark.long
def test_two_runs_at_once_each_bring_their_own_steps(home):
    (home / "mine.py").write_text(
        "from chordal import step\n@step('mine.open')\ndef open_gate():\n    open('open', 'w').close()\n"
    )
    with started("run", pay_then_gate(home), "--steps", STEPS, cwd=home) as first:
        wait_until((home / "at-gate").exists)
        chordal("run", saved(one("mine.open"), home), "--steps", "mine", cwd=home, expect=0)
        assert finished(first).status == 0
    wait_until(lambda: not processes_in(home))


def test_an_unknown_impl_is_refused_before_the_run_exists(home):
    result = chordal("run", saved(one("shop.ecko"), home), "--steps", STEPS, cwd=home, expect=1)
    assert (
        "CH-4101" in result.err and "'shop.ecko'" in result.err and "did you mean 'shop.echo'" in result.err
    )
    assert len(result.err.splitlines()) == 1
    assert "no --steps" in chordal("run", saved(one("shop.echo"), home), cwd=home, expect=1).err
    assert chordal("runs", "--json", cwd=home).json == []


def test_steps_that_cannot_be_imported_show_the_users_error(home):
    (home / "broken.py").write_text("print('noise')\nraise KeyError('no such table')\n")
    result = chordal("run", saved(one("x"), home), "--steps", "broken", "--json", cwd=home, expect=2)
    assert "no such table" in result.json["errors"][0]["message"]


def test_without_redis_the_error_says_how_to_install_it(home):
    if any(
        shutil.which(name, path=os.path.dirname(sys.executable)) for name in ("redis-server", "valkey-server")
    ):
        pytest.skip("the server is installed beside Python")
    result = chordal("run", saved(one("x"), home), cwd=home, env={"PATH": str(home)}, expect=2)
    assert "redis" in result.err and "install" in result.err


@pytest.mark.long
def test_a_held_run_says_what_to_do_and_goes_on_once_that_is_done(home):
    command = ["run", saved(paying("shop.drop", home), home), "--steps", STEPS, "--id", "h"]
    assert (
        "chordal resolve h pay (--committed --output amount=..." in chordal(*command, cwd=home, expect=3).out
    )
    chordal("resolve", "h", "pay", "--committed", "--output=amount=7", "--reason=seen", cwd=home, expect=0)
    assert chordal(*command, "--json", cwd=home, expect=0).json["outputs"] == {"amount": 7}


def test_running_a_held_run_again_asks_its_probe_again(home):
    command = ["run", saved(paying("shop.murky", home), home), "--steps", STEPS, "--id", "h", "--json"]
    chordal(*command, cwd=home, expect=3)
    (home / "open").touch()
    assert chordal(*command, cwd=home, expect=0).json["outputs"] == {"amount": 5}


def test_a_run_that_waits_for_a_person_says_how_to_answer(home):
    with started("run", saved(reviewing(), home), "--id", "r", "--json", cwd=home) as process:
        next(line for line in process.stderr if "chordal decide r review --output approved=..." in line)
        chordal("decide", "r", "review", "--output", "approved=true", cwd=home, expect=0)
        assert finished(process).json["outputs"] == {"approved": True}


def test_a_detached_run_goes_on_in_the_background_and_then_stops_it(home):
    assert (
        chordal("run", pay_then_gate(home), "--steps", STEPS, "--id=-d", "--detach", cwd=home, expect=0).out
        == "-d\n"
    )
    wait_until((home / "at-gate").exists)
    (home / "open").touch()
    chordal("wait", "--", "-d", cwd=home, expect=0)
    wait_until(lambda: not processes_in(home))


def test_up_serves_other_commands_until_it_is_stopped(home):
    port = free_port()

    def flower_answers():
        with (
            suppress(OSError),
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://127.0.0.1:{port}/healthcheck"
            ) as reply,
        ):
            return reply.status == 200

    with started("up", "--steps", STEPS, "-c", 2, "--port", port, cwd=home) as process:
        assert "2 slots on default" in process.stdout.readline()
        result = chordal(
            "run", saved(echoing(n="integer"), home), "--input", "n=3", "--json", cwd=home, expect=0
        )
        assert result.json["outputs"] == {"n": 3}
        wait_until(flower_answers)
        process.send_signal(signal.SIGINT)
        assert finished(process).status == 0
    wait_until(lambda: not processes_in(home))


def test_a_worker_with_no_url_joins_local_mode_and_stops_on_sigterm(home):
    with started("worker", "--steps", STEPS, "-c", 1, cwd=home) as process:
        wait_until(lambda: "1 worker with 1 slot" in chordal("doctor", cwd=home).out)
        chordal("run", saved(echoing(n="integer"), home), "--input", "n=3", cwd=home, expect=0)
        process.terminate()
        assert finished(process).status == 0
    wait_until(lambda: not processes_in(home))


def test_a_terminal_shows_progress(home):
    screen, terminal = pty.openpty()
    shown = bytearray()

    def watch():
        with suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown.extend(chunk)

    threading.Thread(target=watch, daemon=True).start()
    environment = {"TERM": "xterm", "COLUMNS": "120"}
    with started(
        "run", pay_then_gate(home), "--steps", STEPS, "--json", cwd=home, stderr=terminal, env=environment
    ) as process:
        os.close(terminal)
        wait_until(lambda: b"1/2 done, 1 running, 0 failed" in shown and b"left" in shown)
        (home / "open").touch()
        assert finished(process).json["outcome"] == "succeeded"
    os.close(screen)


def test_a_local_run_sends_its_webhook_before_it_exits_though_the_first_call_fails(home):
    document = saved(watched.failing(), home)
    with Receiver(503) as receiver:
        environment = {"CHORDAL_WEBHOOK": receiver.url}
        chordal("run", document, "--steps", watched.STEPS, cwd=home, env=environment, expect=1)
    assert [json.loads(body)["event"] for body in receiver.taken] == ["failed"]
    assert "no run 'mistyped'" in chordal("history", "mistyped", cwd=home, expect=2).err
