import fcntl
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from chordal_shared.identities import digest
from chordal_shared.model.plan import Artifact, Environment, Resource
from support.performing import Bench, interrupting, outputs_of, perform
from support.servers import wait_until

TEXT = {"stdout": "string"}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")


def shell(command, inputs=None, config=None, **options):
    text = command if isinstance(command, str) else json.dumps(command)
    return perform("chordal.shell", inputs, config={"command": text, **(config or {})}, **options)


def family(folder, then):
    """A command with a child that ignores SIGTERM and one that leaves the session. It lists them all."""
    code = f"""
        import os, signal, subprocess, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        children = [subprocess.Popen(["sleep", "120"], start_new_session=new) for new in (False, True)]
        with open({str(folder / "pids")!r}, "w") as file:
            print(os.getpid(), *(child.pid for child in children), file=file)
        {then}
    """
    return json.dumps([sys.executable, "-c", textwrap.dedent(code)])


def survivors(folder):
    pids = [int(pid) for pid in (folder / "pids").read_text().split()]
    assert len(pids) == 3
    return [pid for pid in pids if psutil.pid_exists(pid)]


@pytest.mark.parametrize("value", ["a b", "$(touch made); `touch made` > made", "'\"\\\n", "", "{x} * 名前"])
def test_a_value_is_one_argument_and_never_shell_text(value, tmp_path):
    report = shell("printf <%s> {x}", {"x": value}, {"cwd": str(tmp_path)}, outputs=TEXT)
    assert (outputs_of(report), list(tmp_path.iterdir())) == ({"stdout": f"<{value}>"}, [])


@pytest.mark.parametrize(
    ("command", "value", "words"),
    [
        ("sh -c 'echo {x}'", "a", "would become code"),
        ("env A=1 /bin/bash -euo pipefail -c 'echo {x}'", "a", "would become code"),
        ("{x} hello", "echo", "cannot come from an input"),
        ("echo {x}", "-n", "would be read as an option"),
        ("echo {x}", "a\0b", "NUL"),
        ("echo {x}", {"a": 1}, "must be text"),
        ("echo {y}", "a", "needs an input named 'y'"),
        ("echo 'open", "a", "not a list of words"),
        ("", "a", "missing or empty"),
        ("./no-such-program", "a", "could not be started"),
    ],
)
def test_a_command_that_is_unsafe_or_wrong_is_declined(command, value, words):
    report = shell(command, {"x": value})
    assert report.ending == "declined" and words in report.failure.message


def test_a_script_takes_values_as_arguments_and_variables():
    command = ["sh", "-c", 'printf "%s|" "${x}" "$1" "$2"', "--", "{x}", "{n}"]
    report = shell(command, {"x": "-v $HOME", "n": -5}, {"env.x": "{x}"}, outputs=TEXT)
    assert outputs_of(report) == {"stdout": "-v $HOME|-v $HOME|-5|"}


def test_inputs_and_outputs_travel_as_json():
    inputs, types = {"n": 2**70, "raw": "/w=="}, {"n": "integer", "raw": "binary"}
    assert outputs_of(shell("cat", inputs, ports=types, outputs=types)) == inputs
    counted = shell(
        "wc -c", inputs, {"stdin": "raw"}, ports=types, outputs={"stdout": "integer", "exitCode": "integer"}
    )
    assert outputs_of(counted) == {"stdout": 1, "exitCode": 0}


@pytest.mark.parametrize(
    "command", ["echo hello", "echo [1]", """echo '{{"n": "1"}}'""", "head -c 2000 /dev/zero"]
)
def test_output_that_does_not_fit_is_unusable(command):
    assert shell(command, outputs={"n": "integer"}, settings={"max_value_bytes": 1000}).ending == "unusable"


def test_the_environment_holds_only_what_was_asked_for(monkeypatch):
    for name in ("UNRELATED", "REGION", "CHORDAL_WEBHOOK"):
        monkeypatch.setenv(name, "set")
    report = shell("env", environment=Environment(("REGION", "CHORDAL_WEBHOOK")), outputs=TEXT)
    names = {line.partition("=")[0] for line in outputs_of(report)["stdout"].splitlines()}
    assert {"PATH", "REGION", "STEP_IDEMPOTENCY_KEY"} <= names
    assert not {"UNRELATED", "CHORDAL_WEBHOOK"} & names


def test_a_failure_has_the_logs_without_the_credential(monkeypatch):
    monkeypatch.setenv("BANK_KEY", "open sesame")
    bank = Resource("bank", "service", credential_ref="BANK_KEY")
    report = shell(
        """sh -c 'echo "out $KEY"; echo "err $KEY" >&2; exit 3'""",
        config={"credential.KEY": "bank"},
        resources=[bank],
    )
    assert (report.ending, report.failure.message) == ("raised", "'sh' exited with status 3: err ***")
    assert sorted(report.log.splitlines()) == ["err ***", "out ***"]


@pytest.mark.parametrize(
    ("meaning", "ending", "error_class"),
    [
        ("ok", "returned", None),
        ("transient", "raised", "transient"),
        ("declined not_found", "declined", "not_found"),
    ],
)
def test_the_document_says_what_an_exit_status_means(meaning, ending, error_class):
    report = shell("false", config={"exit.1": meaning})
    assert (report.ending, report.failure and report.failure.error_class) == (ending, error_class)


def test_artifacts_are_files_for_the_command(tmp_path):
    (tmp_path / "in.txt").write_text("b\na\n")
    source = Artifact("rows", "dataset", uri=str(tmp_path / "in.txt"), digest=digest(b"b\na\n"))
    target = Artifact("sorted", "report", uri=str(tmp_path / "out/sorted.txt"))
    report = shell("sort -o {artifact.sorted} {artifact.rows}", artifacts=[(source, "in"), (target, "out")])
    assert (tmp_path / "out/sorted.txt").read_text() == "a\nb\n"
    assert {each["digest"] for each in report.facts["artifacts"]} == {digest(b"b\na\n"), digest(b"a\nb\n")}
    linked = shell(["ln", "-s", str(tmp_path / "in.txt"), "{artifact.sorted}"], artifacts=[(target, "out")])
    assert linked.ending == "unusable"


@linux_only
def test_nothing_is_left_running_after_a_command_ends(tmp_path):
    assert shell(family(tmp_path, "pass")).ending == "returned"
    assert survivors(tmp_path) == []


@linux_only
def test_every_process_ends_on_an_interruption(tmp_path):
    bench = Bench()
    command = family(tmp_path, f"os.kill({os.getpid()}, signal.SIGUSR1); time.sleep(120)")
    with interrupting(bench.runner):
        report = bench.perform("chordal.shell", config={"command": command})
    assert (report.ending, survivors(tmp_path)) == ("interrupted", [])


@linux_only
def test_the_lock_of_a_killed_worker_is_free_only_when_its_command_is_gone(tmp_path):
    code = """
        import fcntl, os, sys
        from support.performing import Bench
        bench = Bench()
        bench.lock_fd = os.open(sys.argv[1], os.O_CREAT | os.O_RDWR)
        fcntl.flock(bench.lock_fd, fcntl.LOCK_EX)
        bench.perform("chordal.shell", config={"command": sys.argv[2]})
    """
    arguments = [textwrap.dedent(code), tmp_path / "lock", family(tmp_path, "time.sleep(120)")]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", *arguments], env=environment, start_new_session=True
    ) as worker:
        try:
            wait_until(lambda: (tmp_path / "pids").exists() and (tmp_path / "pids").read_text())
        finally:
            os.killpg(worker.pid, signal.SIGKILL)
    with open(tmp_path / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert survivors(tmp_path) == []


@pytest.mark.parametrize(
    ("command", "harmless", "harmful"),
    [
        ("ssh host rm {value}", "logs/a.txt", "a b"),
        ("timeout 5 ssh host 'cat {value}'", "a", "$(id)"),
        ("awk -F , '$1 == {value}'", "7", 'system("id")'),
        ("sed -n s/NAME/{value}/p", "Ann Lee", "a/;e id;/"),
        ("psql --command='DELETE FROM t WHERE id = {value}'", "7", "7 or true"),
        ("awk -v name={value} 'BEGIN {{print name}}' {value}", "any 'text'; at all", None),
        ("sed -e s/a/b/ {value}", "my file (1).txt", None),
        ("echo ssh {value}", "a b", None),
    ],
)
def test_a_value_goes_into_another_programs_code_only_if_it_is_plain(
    tmp_path, monkeypatch, command, harmless, harmful
):
    for program in ("ssh", "awk", "sed", "psql"):
        (tmp_path / program).write_text("#!/bin/sh\n")
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    assert perform("chordal.shell", {"value": harmless}, config={"command": command}).ending == "returned"
    if harmful:
        report = perform("chordal.shell", {"value": harmful}, config={"command": command})
        assert report.ending == "declined" and "would become code" in report.failure.message
