"""A rolling upgrade: no process of 0.1.0 ever works on a run whose keys it would derive differently."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from chordal import Client
from chordal_shared.errors import Unavailable
from chordal_shared.ledger.workers import live_workers
from support.cli import chordal, started
from support.servers import RedisServer, wait_until
from upgrade import program
from upgrade.bank import Bank
from upgrade.release import released_key, unpack

OLD_CLIENT = """
import sys, program
from chordal import Client
client = Client()
client.submit(program.pair(), run_id="failed").wait(60)
client.submit(program.waiting("signal"), run_id="waiting")
print("submitted", flush=True)
client.run(input()).resume(run_id="new+old")
"""


def test_the_release_serves_its_own_runs_and_is_shut_out_by_the_first_new_one(tmp_path, monkeypatch):
    release = unpack(tmp_path / "release")
    shutil.copy(program.__file__, tmp_path)
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer(tmp_path / "redis"))
        bank = stack.enter_context(Bank({("failed", "last"): "decline", ("new", "last"): "decline"}))
        monkeypatch.setenv("BANK_URL", bank.url)
        Path("chordal.toml").write_text(f'url = "{redis.url}"\nwitness = "witness"\nlease = 3\n')

        def signal_all(process, number):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)

        def worker(env=None):
            options = {"env": env, "stdout": None, "stderr": None, "start_new_session": True}
            process = stack.enter_context(started("worker", "--steps=program", "-c1", **options))
            stack.callback(signal_all, process, signal.SIGKILL)
            return process

        old_worker = worker(release)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-c", OLD_CLIENT]
        old_client = stack.enter_context(
            subprocess.Popen(command, env=os.environ | release, text=True, **pipes)
        )
        stack.callback(old_client.kill)
        assert old_client.stdout.readline() == "submitted\n"
        worker()
        client = stack.enter_context(Client())
        ledger = client.engine.ledger
        wait_until(lambda: len(live_workers(ledger)) == 2, "both workers", 60)

        for start in (
            lambda: client.submit(program.pair(), run_id="new"),
            lambda: client.run("failed").resume(),
            lambda: client.run("failed").fork(program.pair()),
            lambda: client.add_schedule("nightly", program.pair(), "@daily"),
        ):
            with pytest.raises(Unavailable, match=f":{old_worker.pid}-") as refusal:
                start()
            assert refusal.value.code == "CH-1067"
        assert (len(client.runs()), client.schedules()) == (2, [])
        client.run("waiting").signal("go")
        assert client.run("waiting").wait(60).outcome == "succeeded"
        assert bank.keys_of("waiting") == sorted(released_key("waiting", name) for name in ("first", "last"))

        signal_all(old_worker, signal.SIGSTOP)
        wait_until(lambda: len(live_workers(ledger)) == 1, "the frozen worker to be forgotten", 60)
        run = client.submit(program.pair(), run_id="new")
        signal_all(old_worker, signal.SIGCONT)
        assert run.wait(60).outcome == "failed"
        assert "not an integer" in old_client.communicate("new\n", 60)[1]
        assert run.resume(run_id="new+1").wait(60).outcome == "succeeded"
        paid = [payment for payment in bank.payments if payment["run"].startswith("new")]
        assert [payment["operation"] for payment in paid] == ["first", "last"]
        assert not any(Path(payment["code"]).is_relative_to(tmp_path) for payment in paid)
        late = chordal("worker", "--steps=program", env=release)
        assert late.status != 0 and "CH-1004" in late.err
