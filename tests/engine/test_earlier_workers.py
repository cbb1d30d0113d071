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
from chordal.evidence.packing import FEWEST_IN_A_PACK
from chordal.evidence.sealing import seal_all
from chordal_shared.errors import Unavailable
from chordal_shared.ledger.keys import LEDGER_FORMAT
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
OLD_LIMITED = """
import program
from chordal import Client
Client().submit(program.loop(), {"sellers": list("abcdefgh")}, run_id="loop")
"""
OLD_READER = """
import sys
from chordal import Client
run = Client().run(sys.argv[1])
print(run.wait(60).outcome, run.verify().problems)
"""


class Site(ExitStack):
    """A folder with a Redis, a bank and the settings that both versions read."""

    def __init__(self, folder, monkeypatch, script):
        super().__init__()
        self.release = unpack(folder / "release")
        shutil.copy(program.__file__, folder)
        monkeypatch.chdir(folder)
        redis, self.bank = self.enter_context(RedisServer(folder / "redis")), self.enter_context(Bank(script))
        monkeypatch.setenv("BANK_URL", self.bank.url)
        Path("chordal.toml").write_text(
            f'url = "{redis.url}"\nwitness = "witness"\nlease = 3\nstore = "store"'
        )

    def start(self, *arguments, env=None):
        options = {"env": env, "stdout": None, "stderr": None, "start_new_session": True}
        process = self.enter_context(started(*arguments, **options))
        self.callback(signal_all, process, signal.SIGKILL)
        return process

    def worker(self, env=None):
        return self.start("worker", "--steps=program", "-c1", env=env)

    def run_on_release(self, source, *arguments):
        command = [sys.executable, "-c", source, *arguments]
        return subprocess.check_output(command, env=os.environ | self.release, text=True, timeout=90)


def signal_all(process, number):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def test_the_release_serves_its_own_runs_and_is_shut_out_by_the_first_new_one(tmp_path, monkeypatch):
    with Site(tmp_path, monkeypatch, {("failed", "last"): "decline", ("new", "last"): "decline"}) as site:
        release, bank, worker = site.release, site.bank, site.worker
        old_worker = worker(release)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-c", OLD_CLIENT]
        old_client = site.enter_context(
            subprocess.Popen(command, env=os.environ | release, text=True, **pipes)
        )
        site.callback(old_client.kill)
        assert old_client.stdout.readline() == "submitted\n"
        worker()
        client = site.enter_context(Client())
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
        # The new worker's heartbeat may lapse too while it starts, so a count of workers would not tell.
        wait_until(
            lambda: all(each.ledger_format == LEDGER_FORMAT for each in live_workers(ledger)),
            "the frozen worker to be forgotten",
            60,
        )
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


@pytest.mark.long
def test_the_release_finishes_beside_one_new_reconciler_what_a_killed_new_worker_left(tmp_path, monkeypatch):
    with Site(tmp_path, monkeypatch, {("loop", "each[0]/pay"): "book and hang"}) as site:
        site.run_on_release(OLD_LIMITED)
        new_worker = site.worker()
        wait_until(lambda: site.bank.hanging, "a payment", 60)
        signal_all(new_worker, signal.SIGKILL)
        site.start("reconciler")
        site.worker(site.release)
        assert site.run_on_release(OLD_READER, "loop") == "succeeded []\n"
        assert len(site.bank.payments) == len(set(site.bank.keys_of("loop"))) == 8


@pytest.mark.long
def test_a_backup_of_the_release_s_ledger_brings_it_back_with_the_later_runs_readable(tmp_path, monkeypatch):
    with Site(tmp_path, monkeypatch, {}) as site:
        site.run_on_release(OLD_LIMITED)
        with Client() as client:
            client.engine.store.join()
            chordal("backup", "backups", expect=0)
            for number in range(FEWEST_IN_A_PACK):
                client.submit(program.waiting("signal"), run_id=f"later-{number}").cancel()
            seal_all(client.engine)
        assert list(Path("store/packs").iterdir())
        chordal("restore", "backups", "--replace", "--reason=going back", expect=0)
        assert site.run_on_release(OLD_READER, "later-0") == "cancelled []\n"
        assert chordal("status", "loop", "--json", env=site.release).json["outcome"] == "running"
