"""Upgrades in place: the release writes the data and is killed, and today's code carries on.

Today's code is driven only by documented names and the command line, so these tests outlast any reshaping.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from chordal import Client, ScheduledTime
from support.cli import chordal, finished, started
from support.servers import RedisServer, wait_until
from upgrade import program
from upgrade.bank import Bank
from upgrade.release import released_key, unpack

HERE = Path(__file__).parent
SCRIPT = {
    ("failed", "last"): "decline",
    ("compensated", "last"): "decline",
    ("resumed", "each[0]/pay"): "decline",
    ("held", "pay"): "book and hang up",
    ("loop", "each[2]/pay"): "book and hang",
    ("loop", "each[3]/pay"): "hang",
    ("subworkflow", "child/first"): "book and hang",
    ("calls", "pay:call/two"): "book and hang",
    ("unwinding", "last"): "decline",
    ("unwinding", "second:undo/refund_second"): "book and hang",
    ("http-verbatim", "pay"): "book and hang",
    ("http-unquoting", "pay"): "book and hang",
    ("http-deduplicating", "pay"): "book and hang",
}
IN_FLIGHT = sum(fate.endswith("hang") for fate in SCRIPT.values())
UNDONE_SAGA = ["first", "second", "second:undo/refund_second", "first:undo/refund_first"]
PAYMENTS = {
    **dict.fromkeys(("succeeded", "signal", "person", "paused", "queued", "unsealed"), ("first", "last")),
    **dict.fromkeys(("held", "timer", "http-verbatim", "http-unquoting", "http-deduplicating"), ("pay",)),
    "cancelled": ["first", "last"],
    "failed": ["first", ("last", 1)],
    "compensated": [*UNDONE_SAGA, ("first", 1), ("second", 1), ("last", 1)],
    "resumed": [("each[0]/pay", 1), "each[1]/pay"],
    "loop": [f"each[{index}]/pay" for index in range(6)],
    "subworkflow": ["child/first", "child/last"],
    "calls": ["pay:call/one", "pay:call/two", "pay:call/three"],
    "unwinding": UNDONE_SAGA,
}
"""All that each family has paid in the end: an operation, and its key's generation if that has risen."""
ENDED = ("succeeded", "failed", "compensated", "cancelled")


@pytest.fixture
def release(tmp_path, monkeypatch):
    """The release's environment. The current folder is the user's project."""
    for name in [name for name in os.environ if name.startswith("CHORDAL_")]:
        monkeypatch.delenv(name)
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    for name in ("program.py", "before.py"):
        shutil.copy(HERE / name, project)
    return unpack(tmp_path / "release")


@contextmanager
def open_bank(monkeypatch, script):
    with Bank(script) as bank:
        monkeypatch.setenv("BANK_URL", bank.url)
        yield bank


@contextmanager
def worker(env=None):
    """It is killed on leaving, with all of its processes."""
    log = Path("worker.log")
    with (
        log.open("w") as output,
        started(
            *("worker", "--steps", "program", "-c", IN_FLIGHT + 2 if env else 2),
            env=env,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            print(log.read_text()[-4000:], file=sys.stderr)


def test_a_fleet_carries_on_with_all_that_the_release_left(release, tmp_path, monkeypatch):
    with RedisServer(tmp_path / "redis") as redis, open_bank(monkeypatch, SCRIPT) as bank:
        settings = {"url": redis.url, "store": str(tmp_path / "store"), "witness": str(tmp_path / "witness")}
        settings |= {"allow": ["chordal.http"], "seal_after": 0.1}
        Path("chordal.toml").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))
        seen = use_the_release(release, bank)
        redis.kill()
        redis.start()
        with Client() as client:
            check_that_everything_opens(client, seen)
            check_the_exported_bundle(client)
            check_that_old_ids_give_old_runs(client, seen)
            with worker():
                carry_on_live_runs(client)
                carry_on_families(client)
                carry_on_the_schedule(client, bank, seen)
                use_the_cache_and_replay(client)
                check_payments(client, bank)
                check_all_evidence(client)
            check_retention(client)


def use_the_release(release, bank):
    """Returns the status and the trace of each run, as the release last showed them."""

    def run_script(phase):
        subprocess.run([sys.executable, "before.py", phase], env=os.environ | release, check=True, timeout=90)

    with worker(release):
        chordal("keygen", "release", env=release, expect=0)
        run_script("working")
        wait_until(lambda: len(bank.hanging) == IN_FLIGHT, "every payment that is to be in doubt")
    run_script("stopped")
    folder = Path(release["PYTHONPATH"].split(os.pathsep)[0])
    assert {Path(p["code"]).is_relative_to(folder) for p in bank.payments if "code" in p} == {True}
    assert 0 < len(bank.keys_of("loop")) < 6
    return json.loads(Path("seen.json").read_text())


def check_that_everything_opens(client, seen):
    outcomes = {run_id: old["status"]["outcome"] for run_id, old in seen.items()}
    assert set(outcomes.values()) == {*ENDED, "running", "paused", "held"}
    assert {row["run"]: row["outcome"] for row in chordal("runs", "--json", expect=0).json} == outcomes
    for run_id, old in seen.items():
        run = client.run(run_id)
        status = json.loads(json.dumps(run.status().to_json()))
        for field in ("workflow", "outcome", "nodes", "outputs", "errors", "progress", "evidence"):
            assert contains(status[field], old["status"][field]), (run_id, field)
        assert contains(run.trace(), old["trace"]), run_id
        assert all(run.explain(node) for node in status["nodes"])
    assert "quoting" in chordal("logs", "large", expect=0).out
    assert "not wanted" in chordal("history", expect=0).out
    assert client.run("cancelled").status().to_json()["cancellation"]["committed"] == ["first"]


def contains(new, old):
    """Whether they are equal, but for fields that have been added."""
    if isinstance(old, dict):
        return all(name in new and contains(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(contains, new, old))
    return new == old


def check_the_exported_bundle(client):
    verified = chordal("verify", "bundle", "--key", "release.pub", "--json", expect=0).json
    assert (verified["run"], verified["signed_by"]) == ("large", "release")
    chordal("diff", "bundle", "large", "--exit-code", expect=0)
    client.run("large").promote("text", "text.txt", raw=True)
    assert Path("text.txt").read_text() == "q" * 300_000


def check_that_old_ids_give_old_runs(client, seen):
    for run_id, (flow, inputs) in program.submissions().items():
        assert contains(client.submit(flow, inputs, run_id).trace(), seen[run_id]["trace"]), run_id
    assert len(client.runs()) == len(seen)


def outcome_of(run):
    """Unlike `wait`, this waits through a hold."""
    with suppress(TimeoutError):
        wait_until(lambda: run.summary().outcome in ENDED, timeout=60)
    return run.status().outcome


def carry_on_live_runs(client):
    held = chordal("effects", "held", "--json").json
    assert [effect["key"] for effect in held] == [released_key("held", "pay")]
    client.run("held").resolve("pay", "committed", {"receipt": "by hand"}, reason="it is in the statement")
    client.run("signal").signal("go")
    assert len(client.inbox("person")) == 1
    client.run("person").decide("approve", {"approved": True})
    client.run("paused").resume()
    receipts = {
        **dict.fromkeys(("signal", "person", "paused", "queued"), "last"),
        **dict.fromkeys(("http-verbatim", "http-unquoting", "http-deduplicating")),
        "held": "by hand",
        "timer": "pay",
        "loop": PAYMENTS["loop"],
        "subworkflow": "child/last",
        "calls": " ".join(PAYMENTS["calls"]),
    }
    for run_id, receipt in receipts.items():
        run = client.run(run_id)
        assert (outcome_of(run), run.status().outputs.get("receipt")) == ("succeeded", receipt), run.status()
    assert outcome_of(client.run("unwinding")) == "compensated"


def carry_on_families(client):
    ended = ("failed", "compensated", "cancelled", "unsealed")
    runs = [client.run(run_id).resume(run_id=f"{run_id}+1") for run_id in ended]
    for run in runs[2:]:
        run.signal("go")
    runs.append(client.run("resumed").fork(inputs={"sellers": ["ann", "bob"]}, run_id="resumed+2"))
    runs.append(client.run("succeeded").fork(program.pair(), run_id="succeeded+1"))
    assert {run.id: outcome_of(run) for run in runs} == {run.id: "succeeded" for run in runs}
    assert client.run("resumed+2").status().outputs == {"receipt": ["each[0]/pay", "each[1]/pay"]}


def carry_on_the_schedule(client, bank, seen):
    def paid():
        return [payment["run"] for payment in bank.payments if payment["run"].startswith("often-")]

    (first,) = (run_id for run_id in seen if run_id.startswith("often-"))
    client.add_schedule("often", program.scheduled(), "* * * * * *", inputs={"time": ScheduledTime()})
    (schedule,) = chordal("schedule", "list", "--json", expect=0).json
    assert (schedule["name"], schedule["terms"]["missed"]) == ("often", "latest")
    client.run(first).signal("go")
    wait_until(lambda: len(paid()) > 1, "the schedule's next run")
    client.remove_schedule("often")
    _, second = paid()
    client.run(second).signal("go")
    assert [outcome_of(client.run(run_id)) for run_id in (first, second)] == ["succeeded"] * 2
    assert bank.keys_of(first) == [released_key(first, "pay")]


def use_the_cache_and_replay(client):
    assert any(event.get("cache") == "hit" for event in client.run("cache-hit").trace())
    assert client.submit(program.quoted(3, cache=True), run_id="cached-anew").wait(60).outputs == {
        "text": "qqq"
    }
    assert chordal("replay", "bundle", "--json", expect=0).json["verdict"] == "match"


def check_payments(client, bank):
    for family, payments in PAYMENTS.items():
        keys = (released_key(family, *([paid] if isinstance(paid, str) else paid)) for paid in payments)
        assert bank.keys_of(family) == sorted(keys), family
    assert client.effects() == []


def check_all_evidence(client):
    for number, row in enumerate(chordal("runs", "--json", expect=0).json):
        run = client.run(row["run"])
        assert run.verify().problems == [], run.id
        run.export(f"exported-{number}")
        assert client.verify(f"exported-{number}").problems == [], run.id


def check_retention(client):
    everything = {row.run for row in client.runs()}
    first = chordal("gc", "--older-than", "0s", "--json", expect=0).json
    assert set(first["kept"]) >= {"cached", "large"}, "a cache entry came from one, and one was promoted"
    last = chordal("gc", "--older-than", "0s", "--cache-older-than", "0s", "--json", expect=0).json
    assert {*first["removed"], *last["removed"]} == everything - set(last["kept"])
    assert {run_id.partition("-replay")[0] for run_id in last["kept"]} == {"large"}
    assert client.run("large").verify().problems == []
    assert client.submit(program.pair(), run_id="failed").status().outcome == "failed"


def test_local_mode_carries_on_a_run_that_the_release_was_paying(release, monkeypatch):
    with open_bank(monkeypatch, {("local", "first"): "book and hang"}) as bank:
        program.pair().save("pair.hxml")
        command = ("run", "pair.hxml", "--steps", "program", "--id", "local", "-c", "1", "--json")
        with started(*command, env=release) as process:
            wait_until(lambda: bank.hanging, "the first payment", timeout=60)
            process.send_signal(signal.SIGINT)
            assert finished(process).status == 130
        assert chordal(*command, expect=0).json["outputs"] == {"receipt": "last"}
        assert bank.keys_of("local") == sorted(released_key("local", name) for name in ("first", "last"))
        chordal("verify", "local", expect=0)
