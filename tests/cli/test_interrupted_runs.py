"""What a local command does about runs that other commands left, or are still following."""

import signal

import pytest

from chordal import Workflow
from chordal.authoring.builder import Limit
from support.cli import chordal, finished, started
from support.servers import wait_until
from support.shop import STEPS, one, processes_in, saved


def paying_twice(home, *, name="errand", **second):
    """Pays, waits for the file `open` in the folder that it is given, and pays again."""
    flow = Workflow(name)
    inputs = {"folder": flow.source("start", outputs={"folder": "string"})["folder"]}
    first = flow.task("first", "shop.pay", inputs=inputs, idempotent=False)
    gate = flow.task("gate", "shop.gate", inputs=inputs, after=first)
    flow.task("second", "shop.pay", inputs=inputs, idempotent=False, after=gate, **second)
    return saved(flow, home)


def run_in(folder, document):
    folder.mkdir(exist_ok=True)
    return ["run", document, "--steps", STEPS, "-c", 2, "--input", f"folder={folder}", "--json"]


def interrupt(command, folder, home, number=signal.SIGINT):
    """Stops the command at the gate, and opens that once the command has gone."""
    with started(*command, cwd=home) as process:
        wait_until((folder / "at-gate").exists)
        process.send_signal(number)
        if number == signal.SIGINT:
            next(line for line in process.stderr if line.startswith("Giving running steps"))
            process.send_signal(number)
        finished(process)
    wait_until(lambda: not processes_in(home))
    (folder / "open").touch()


def payments(folder):
    return len((folder / "paid").read_text().split())


def outcomes(home):
    return [listed["outcome"] for listed in reversed(chordal("runs", "--json", cwd=home, expect=0).json)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL, signal.SIGHUP])
def test_the_same_command_carries_an_interrupted_run_on(home, number):
    command = run_in(home, paying_twice(home))
    with started(*command, cwd=home) as process:
        wait_until((home / "at-gate").exists)
        process.send_signal(number)
        if number == signal.SIGINT:
            next(line for line in process.stderr if line.startswith("Giving running steps"))
        # The first command's worker is still there.
        with started(*command, cwd=home) as again:
            assert "Carrying on run 'errand-" in again.stderr.readline()
            (home / "open").touch()
            assert finished(again).json["outcome"] == "succeeded"
    assert (payments(home), outcomes(home)) == (2, ["succeeded"])


@pytest.mark.long
def test_a_run_that_ends_as_it_is_interrupted_is_reported_once_and_not_repeated(home):
    command = ["run", saved(one("shop.slow_pay", inputs={"folder": str(home)}), home), "--steps", STEPS]
    with started(*command, cwd=home) as process:
        wait_until((home / "at-gate").exists)
        process.send_signal(signal.SIGINT)
        next(line for line in process.stderr if line.startswith("Giving running steps"))
        (home / "open").touch()
        assert finished(process).status == 130
    assert "was interrupted, and has ended since" in chordal(*command, cwd=home, expect=0).err
    assert payments(home) == 1
    assert "interrupted" not in chordal(*command, cwd=home, expect=0).err
    assert payments(home) == 2


@pytest.mark.long
def test_new_starts_another_run_and_leaves_the_interrupted_one_to_up(home):
    command = run_in(home, paying_twice(home))
    interrupt(command, home, home)
    assert "not both" in chordal(*command, "--new", "--id=x", cwd=home, expect=2).err
    assert "is left unfinished" in chordal(*command, "--new", cwd=home, expect=0).err
    assert (payments(home), outcomes(home)) == (3, ["running", "succeeded"])
    with started("up", "--steps", STEPS, "-c", 1, "--no-flower", cwd=home):
        wait_until(lambda: payments(home) == 4)


def test_an_edited_workflow_is_refused_after_an_effect_and_a_fork_carries_it_on(home):
    command = run_in(home, paying_twice(home))
    interrupt(command, home, home)
    document = paying_twice(home, queue="payments")
    assert chordal(*command, cwd=home, expect=1).json["errors"][0]["code"] == "CH-1063"
    run = chordal("runs", "--json", cwd=home).json[0]["run"]
    chordal("cancel", run, cwd=home, expect=0)
    chordal("fork", run, document, "--steps", STEPS, "-c", 2, cwd=home, expect=0)
    assert payments(home) == 2


@pytest.mark.long
def test_a_commands_workers_leave_other_runs_alone_and_resume_gives_those_workers(home):
    document, old, live, quick = paying_twice(home), home / "old", home / "live", home / "quick"
    interrupt([*run_in(old, document), "--id=old"], old, home)
    with started(*run_in(live, document), "--id=live", "-c", 1, cwd=home) as beside:
        wait_until((live / "at-gate").exists)
        chordal("pause", "live", cwd=home, expect=0)
        command = run_in(quick, document)
        (quick / "open").touch()
        chordal(*command, cwd=home, expect=0)
        (live / "open").touch()
        assert "No worker" not in chordal("resume", "live", cwd=home, expect=0).err
        assert finished(beside).status == 0
    assert [payments(folder) for folder in (old, live, quick)] == [1, 2, 2]
    chordal("resume", "old", "--steps", STEPS, "-c", 1, cwd=home, expect=0)
    assert payments(old) == 2


def test_a_command_does_not_borrow_the_steps_of_another_commands_workers(home):
    with started(*run_in(home, paying_twice(home)), cwd=home):
        wait_until((home / "at-gate").exists)
        assert "no --steps" in chordal("run", saved(one("shop.echo"), home), cwd=home, expect=1).err
        assert "has no worker" not in chordal("doctor", cwd=home).out
        (home / "open").touch()


@pytest.mark.long
def test_an_interrupted_fork_is_carried_on_by_the_same_command(home):
    flow = Workflow("errand")
    first = flow.task("first", "shop.pay", inputs={"folder": str(home)}, idempotent=False)
    flow.task("second", "shop.divide", after=first)
    chordal("run", saved(flow, home), "--steps", STEPS, "-c", 1, "--id=first", cwd=home, expect=1)
    flow = Workflow("errand")
    first = flow.task("first", "shop.pay", inputs={"folder": str(home)}, idempotent=False)
    flow.task("second", "shop.gate", inputs={"folder": str(home)}, after=first)
    command = ["fork", "first", saved(flow, home), "--steps", STEPS, "-c", 1]
    interrupt(command, home, home)
    assert "Carrying on run 'first-fork1-" in chordal(*command, cwd=home, expect=0).err
    assert (payments(home), outcomes(home)) == (1, ["failed", "succeeded"])


@pytest.mark.long
def test_an_interrupted_run_does_not_keep_a_limit_from_the_next(home):
    def queueing(folder):
        folder.mkdir()
        flow = Workflow(folder.name)
        limits = [Limit("bank", concurrency=1)]
        gate = flow.task("gate", "shop.gate", inputs={"folder": str(folder)}, limits=limits)
        flow.repeat("loop", 20, gate, max_concurrency=20)
        return ["run", saved(flow, home), "--steps", STEPS, "-c", 2]

    interrupt(queueing(home / "old"), home / "old", home)
    command = queueing(home / "next")
    (home / "next/open").touch()
    chordal(*command, cwd=home, env={"CHORDAL_LEASE": "600"}, expect=0)
    assert outcomes(home) == ["running", "succeeded"]


def test_a_command_s_run_uses_the_steps_that_only_up_has(home):
    (home / "mine.py").write_text("from chordal import step\n@step('mine.rest')\ndef rest():\n    pass\n")
    flow = Workflow("mixed")
    theirs = flow.task("theirs", "shop.echo", after=flow.task("first", "mine.rest"))
    flow.task("last", "mine.rest", after=theirs)
    with started("up", "--steps", STEPS, "-c", 1, "--no-flower", cwd=home) as up:
        up.stdout.readline()
        chordal("run", saved(flow, home), "--steps", "mine", "-c", 1, cwd=home, expect=0)
