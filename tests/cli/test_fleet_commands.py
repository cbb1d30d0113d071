import json
import signal

import pytest

from chordal import Workflow
from support.cli import chordal, finished, started
from support.fleet import Fleet
from support.servers import free_port, wait_until
from support.shop import echoing, one, paying, paying_each, payment, reviewing, reviewing_each, saved

ESCAPE = "\x1b[2J\x1b]0;owned\x07[bold red]\u202e"


def one_message(result):
    assert result.out == "" and len(result.err.splitlines()) == 1, result
    return result.err


def test_inputs_are_read_by_type_and_laid_over_the_file(fleet, tmp_path):
    flow = echoing(code="string", n="integer", day="date", ok="boolean", xs="array<number>", name="string")
    (tmp_path / "in.json").write_text('{"n": 1,\r\n"name": "Zoë 李"}', encoding="utf-8-sig")
    pairs = [f"--input={pair}" for pair in ("code=007=x", "n=2", "day=2027-01-02", "ok=TRUE", "xs=[1,2.5]")]
    result = chordal(
        "run",
        saved(flow, tmp_path),
        *pairs,
        "--inputs",
        tmp_path / "in.json",
        "--json",
        fleet=fleet,
        expect=0,
    )
    assert result.json["outputs"] == {
        "code": "007=x",
        "n": 2,
        "day": "2027-01-02",
        "ok": True,
        "xs": [1, 2.5],
        "name": "Zoë 李",
    }


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "input 'count' (integer) is missing"),
        (["--input", "count=many"], "input 'count': 'many' is not an integer"),
        (["--input", "cuont=1"], "did you mean 'count'"),
        (["--input", "count"], "has no '='"),
    ],
)
def test_a_bad_input_gives_one_message(fleet, tmp_path, arguments, said):
    assert said in one_message(
        chordal("run", saved(echoing(count="integer"), tmp_path), *arguments, fleet=fleet, expect=1)
    )


def test_an_id_used_again_is_the_same_run_or_is_refused(fleet, tmp_path):
    command = ["run", saved(echoing(n="integer"), tmp_path), "--id", "again"]
    chordal(*command, "--input", "n=1", fleet=fleet, expect=0)
    chordal(*command, "--input", "n=1", fleet=fleet, expect=0)
    assert "other inputs" in one_message(chordal(*command, "--input", "n=2", fleet=fleet, expect=1))


def test_a_step_that_no_worker_has_is_refused(fleet, tmp_path):
    assert "'shop.nothing'" in one_message(
        chordal("run", saved(one("shop.nothing"), tmp_path), fleet=fleet, expect=1)
    )


def test_unreachable_redis_gives_one_message_without_the_password(tmp_path):
    url = f"redis://:swordfish@127.0.0.1:{free_port()}"
    message = one_message(chordal("run", saved(one("x"), tmp_path), "--url", url, cwd=tmp_path, expect=2))
    assert "cannot use Redis" in message and "swordfish" not in message
    report = chordal("--url", url, "doctor", "--json", cwd=tmp_path, expect=1).json
    assert [(check["name"], check["status"]) for check in report["checks"]] == [("redis", "problem")]


def test_a_step_that_returns_the_wrong_thing_fails_the_run(fleet, tmp_path):
    result = chordal(
        "run", saved(one("shop.wrong", outputs=["x"]), tmp_path), "--json", fleet=fleet, expect=1
    )
    [error] = result.json["errors"]
    assert (error["node"], error["attempt"]) == ("work", 1) and "str" in error["message"]


@pytest.mark.long
def test_a_failing_step_shows_its_place_and_traceback_as_plain_text(fleet, tmp_path):
    flow = Workflow("failing")
    text = flow.source("start", outputs={"text": "string"})["text"]
    flow.task(
        "work",
        "shop.divide",
        inputs={"text": text},
        after=flow.task("say", "shop.say", inputs={"text": text}),
    )
    run_id = "[red]<b>é"
    out = chordal(
        "run", saved(flow, tmp_path), "--id", run_id, f"--input=text={ESCAPE}", fleet=fleet, expect=1
    ).out
    assert (
        "node work, attempt 1, class internal" in out and "shop_steps.py" in out and "perform.py" not in out
    )
    assert f"run {run_id}: failed" in out
    for text in (out, chordal("logs", run_id, fleet=fleet).out, chordal("trace", run_id, fleet=fleet).out):
        assert "\\x1b[2J" in text and "[bold red]" in text and not set(text) & set("\x1b\x07\u202e")
    [log] = chordal("logs", run_id, "say", "--json", fleet=fleet).json
    assert (log["attempt"], log["text"].strip()) == (1, ESCAPE)
    moves = chordal("trace", run_id, "work", "--moves", "--follow", "--json", fleet=fleet).out.splitlines()
    assert [json.loads(move)["to"] for move in moves] == ["READY", "RUNNING", "FAILED"]
    for mistyped in (("logs", "sya"), ("trace", "work[0]/sya"), ("effects", "--node=sya")):
        refusal = chordal(mistyped[0], run_id, mistyped[1], fleet=fleet, expect=2).err
        assert "has no node or operation" in refusal and "sya" in refusal


def test_giving_up_leaves_the_run_going_and_says_so(fleet, tmp_path):
    with started("run", saved(reviewing(), tmp_path), "--id", "left", fleet=fleet) as process:
        next(line for line in process.stderr if "waiting for a person" in line)
        process.send_signal(signal.SIGINT)
        result = finished(process)
    assert result.status == 130 and "chordal wait left" in result.err and "chordal cancel left" in result.err
    assert "still going" in chordal("wait", "left", "--timeout", 0.1, fleet=fleet, expect=2).err
    assert fleet.client.run("left").status().outcome == "running"


def test_an_unknown_run_is_a_json_error(fleet):
    assert chordal("status", "nope", "--json", fleet=fleet, expect=2).json["errors"][0]["code"] == "CH-1002"


@pytest.mark.long
def test_effects_are_resolved_by_iteration_by_node_and_all_at_once(fleet, tmp_path):
    for run_id in ("a", "b"):
        assert (
            fleet.client.submit(paying_each("shop.drop", tmp_path, 2, "batch"), run_id=run_id)
            .wait(30)
            .outcome
            == "held"
        )
    chordal("wait", "a", fleet=fleet, expect=3)
    listed = chordal("effects", "a", "--json", fleet=fleet).json
    assert [effect["operation"] for effect in listed] == ["loop[0]/pay", "loop[1]/pay"]
    shown = chordal("effects", fleet=fleet).out
    assert listed[0]["key"] in shown and "chordal resolve a 'loop[0]/pay'" in shown

    def resolve(*arguments, expect):
        return chordal(
            "resolve", *arguments, "--reason", "statement", "--by", "ops", fleet=fleet, expect=expect
        )

    assert "2 unsettled effects" in resolve("a", "pay", "--failed", expect=1).err
    assert "not an integer" in resolve("a", "loop[1]/pay", "--committed", "--output=amount=x", expect=1).err
    assert "attempt 1, not 2" in resolve("a", "loop[1]/pay", "--failed", "--attempt=2", expect=1).err
    resolve("--all", "--failed", expect=2)
    resolve("a", "pay", "--iteration=1", "--committed", "--output=amount=3", expect=0)
    assert resolve("a", "pay", "--absent", expect=0).out == "a loop[0]/pay: resolved as absent\n"
    assert len(resolve("--all", "--workflow=batch", "--failed", "--json", expect=0).json) == 2
    assert fleet.client.effects("a") == fleet.client.effects("b") == []
    history = chordal("history", "a", "--json", fleet=fleet).json
    assert [(h["by"], h["resolution"], h["reason"]) for h in history] == [
        ("ops", "absent", "statement"),
        ("ops", "committed", "statement"),
    ]
    assert "resolve failed" in chordal("history", fleet=fleet).out


@pytest.mark.long
def test_the_inbox_is_answered_one_iteration_at_a_time(fleet):
    run = fleet.client.submit(reviewing_each(2), run_id="reviews")
    wait_until(lambda: len(fleet.client.inbox(run.id)) == 2)
    first, _ = chordal("inbox", run.id, "--json", fleet=fleet).json
    assert first["inputs"] == {"n": 0} and "approved: boolean" in chordal("inbox", fleet=fleet).out
    answer = ["decide", run.id, "review", "--output", "approved=false"]
    assert "2 open questions" in chordal(*answer, fleet=fleet, expect=1).err
    chordal(*answer, "--iteration", 1, "--shown", first["shown"], fleet=fleet, expect=1)
    chordal(*answer, "--iteration", 0, "--shown", first["shown"], fleet=fleet, expect=0)
    chordal(*answer, fleet=fleet, expect=0)
    assert run.wait(30).outcome == "succeeded"


def test_the_first_signal_stands(fleet):
    flow = Workflow("signalled")
    flow.sink("end", inputs={"n": flow.wait("arrival", event="go", outputs={"n": "integer"})["n"]})
    run = fleet.client.submit(flow)
    assert "there are: go" in chordal("signal", run.id, "gone", fleet=fleet, expect=1).err
    assert chordal("signal", run.id, "go", "--output", "n=4", "--json", fleet=fleet, expect=0).json["first"]
    assert run.wait(30).outputs == {"n": 4}
    assert [event["name"] for event in run.trace() if event.get("event") == "signal"] == ["go"]


@pytest.mark.long
def test_a_selection_is_paused_resumed_and_cancelled(fleet):
    chosen = [fleet.client.submit(reviewing("chosen")).id for _ in range(2)]
    spared = fleet.client.submit(reviewing("spared"))

    def listed(outcome):
        return sorted(
            r["run"]
            for r in chordal("runs", "--workflow=chosen", "--outcome", outcome, "--json", fleet=fleet).json
        )

    chordal("cancel", fleet=fleet, expect=2)
    chordal("pause", "--workflow", "chosen", fleet=fleet, expect=0)
    assert listed("paused") == sorted(chosen)
    chordal("resume", chosen[0], fleet=fleet, expect=0)
    assert listed("paused") == [chosen[1]]
    results = chordal("cancel", "missing", *chosen, "--json", fleet=fleet, expect=1).json
    assert ["refusal" in result for result in results] == [True, False, False]
    chordal("wait", chosen[1], fleet=fleet, expect=1)
    assert listed("cancelled") == sorted(chosen) and spared.status().outcome == "running"
    assert "has ended" in chordal("cancel", chosen[0], fleet=fleet, expect=1).err


def test_a_cancelled_run_shows_its_record(fleet, tmp_path):
    flow = Workflow("errand")
    flow.human("review", after=payment(flow, "shop.pay", tmp_path))
    run = fleet.client.submit(flow)
    wait_until(lambda: fleet.client.inbox(run.id))
    chordal("cancel", run.id, "--reason", "wrong day", "--by", "ops", fleet=fleet, expect=0)
    out = " ".join(chordal("wait", run.id, fleet=fleet, expect=1).out.split())
    for part in ("Cancelled by ops: wrong day", "stopped review", "committed pay", "safe to run again no"):
        assert part in out


def test_the_shell_has_a_client(fleet):
    assert "slots=4" in chordal("shell", fleet=fleet, stdin="print(client.workers())\n", expect=0).out


def test_the_doctor_names_a_missing_step(fleet, tmp_path):
    assert chordal(
        "doctor", saved(paying("shop.pay", tmp_path), tmp_path), "--json", fleet=fleet, expect=0
    ).json["ok"]
    assert (
        "shop.nothing" in chordal("doctor", saved(one("shop.nothing"), tmp_path), fleet=fleet, expect=1).out
    )


def test_following_a_run_outlasts_a_restart_of_redis(tmp_path):
    with (
        Fleet(tmp_path) as fleet,
        started("run", saved(reviewing(), tmp_path), "--id=r", fleet=fleet) as process,
    ):
        next(line for line in process.stderr if "waiting for a person" in line)
        fleet.redis.kill()
        fleet.redis.start()
        fleet.client.run("r").decide("review", {"approved": True})
        assert finished(process).status == 0


def test_a_reconciler_fires_timers_with_no_worker(tmp_path):
    flow = Workflow("napping")
    flow.task("work", "shop.echo", queue="gpu", after=flow.wait("nap", 0.2))
    with Fleet(tmp_path) as fleet, started("reconciler", fleet=fleet) as process:
        run_id = chordal("run", saved(flow, tmp_path), "--detach", "--json", fleet=fleet, expect=0).json[
            "run"
        ]
        wait_until(lambda: fleet.client.run(run_id).status().nodes["work"] == "READY")
        assert "a worker on queue 'gpu'" in chordal("status", run_id, fleet=fleet).out
        assert "chordal worker --steps MODULE -Q gpu" in chordal("doctor", fleet=fleet, expect=1).out
        process.terminate()
        assert finished(process).status == 0
