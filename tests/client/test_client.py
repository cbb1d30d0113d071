import asyncio
import random
import signal
import socket

import pytest

from chordal import AsyncClient, NotFound, Refused, Workflow
from chordal.authoring.builder import Limit, Retry
from chordal.evidence.sealing import seal
from support.cli import chordal
from support.fleet import Fleet
from support.servers import wait_until
from support.shop import STEPS, echoing, one, paying, payment, reviewing


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with Fleet(folder, steps=[STEPS], store=str(folder / "store")) as fleet:
        fleet.start_worker(3)
        yield fleet


def waits_for(run, text):
    wait_until(lambda: any(text in reason for reason in run.status().waiting_for), text)


def instant(name):
    flow = Workflow(name)
    flow.sink("end")
    return flow


def test_pages_of_runs_agree_with_what_was_submitted(tmp_path):
    chooser, expected = random.Random(7), []
    with Fleet(tmp_path, store=str(tmp_path / "store"), durability="relaxed") as fleet:
        client = fleet.client
        client.engine.store.join()
        for number in range(150):
            name, ends = chooser.choice("ab"), chooser.random() < 0.5
            run = client.submit(instant(name) if ends else reviewing(name), run_id=f"r{number:03}")
            if ends and chooser.random() < 0.3:
                seal(client.engine, run.id)
            expected.insert(0, (run.id, name, "succeeded" if ends else "running"))
        assert [(r.run, r.workflow, r.outcome) for r in client.runs(limit=None)] == expected
        assert any(listed.sealed for listed in client.runs(limit=None))
        paged = []
        while page := client.runs(
            outcome="succeeded", workflow="a", limit=7, before=paged[-1] if paged else None
        ):
            paged += [listed.run for listed in page]
            client.submit(instant("a"))
        assert paged == [run for run, *rest in expected if rest == ["a", "succeeded"]]
        with pytest.raises(Refused, match="no outcome 'done'"):
            client.runs(outcome="done")
        with pytest.raises(Refused):
            client.select()


def test_a_status_names_what_the_run_waits_for(fleet, tmp_path):
    flow = Workflow("patient")
    flow.wait("nap", 3600)
    flow.wait("arrival", event="go")
    flow.human("review")
    flow.task("far", "shop.echo", queue="gpu")
    flow.task("flaky", "shop.divide", retry=Retry(2, initial_delay=3600, jitter=False))
    for name in ("first", "second"):
        flow.task(name, "shop.gate", inputs={"folder": str(tmp_path)}, limits=[Limit("till", concurrency=1)])
    run = fleet.client.submit(flow, run_id="patient")
    for text in (
        "timer of 'nap', due at",
        "chordal signal patient go",
        "chordal decide patient review",
        "queue 'gpu'",
        "retry 'flaky', due at",
        "limit 'till'",
    ):
        waits_for(run, text)
    run.pause()
    waits_for(run, "chordal resume patient")
    (tmp_path / "open").touch()
    run.cancel()
    assert run.wait(30).waiting_for == []


def test_a_status_names_a_step_that_no_worker_has(tmp_path):
    with Fleet(tmp_path) as fleet:
        run = fleet.client.submit(one("shop.echo"))
        fleet.start_worker()
        waits_for(run, "that has step 'shop.echo'")
        assert "shop.echo" in chordal("doctor", fleet=fleet, expect=1).out


@pytest.mark.parametrize("compensate", [False, True])
def test_a_cancellation_records_what_was_left(fleet, tmp_path, compensate):
    flow = Workflow("errand")
    pay = payment(flow, "shop.pay", tmp_path).undone_by(flow.task("refund", "shop.echo"))
    pay >> flow.task("gate", "shop.gate", inputs={"folder": str(tmp_path)}) >> flow.task("later", "shop.echo")
    run = fleet.client.submit(flow)
    wait_until((tmp_path / "at-gate").exists)
    run.cancel("wrong day", compensate=compensate)
    run.wait(30)
    (tmp_path / "open").touch()
    ledger = fleet.client.engine.ledger
    wait_until(lambda: not ledger.connection.call("ZCARD", ledger.keys.leases))
    seal(fleet.client.engine, run.id)
    record = run.status().cancellation
    assert (record.by, record.reason, record.stopped, record.unknown) == (
        "tester",
        "wrong day",
        ["gate"],
        ["gate"],
    )
    assert record.requested_at <= record.seen_at <= record.ended_at and record.counts["never_started"] == 1
    left = (record.committed, record.cleanup.undone, record.cleanup.outcome, record.safe_to_rerun)
    assert left == (([], ["pay"], "complete", True) if compensate else (["pay"], [], "not requested", False))


def test_a_cancellation_waits_for_an_unknown_effect_and_says_so(fleet, tmp_path):
    run = fleet.client.submit(paying("shop.drop", tmp_path))
    run.wait(30)
    run.cancel()
    record = run.wait(30).cancellation
    assert (record.unknown, record.ended_at, record.safe_to_rerun) == (["pay"], None, False)
    run.resolve("pay", "absent", reason="not in the statement")
    record = run.wait(30).cancellation
    assert (record.unknown, record.safe_to_rerun) == ([], True)


def test_one_attestation_frees_the_effects_of_a_vanished_host(tmp_path):
    with Fleet(tmp_path, steps=[STEPS], lease=3.0) as fleet:
        client = fleet.client
        vanishing = fleet.start_worker(2, CHORDAL_WITNESS=str(tmp_path / "elsewhere"))
        wait_until(client.workers)
        name = client.workers()[0].name
        runs = [client.submit(paying("shop.probed_pay", tmp_path)) for _ in range(2)]
        wait_until(lambda: all(run.summary().progress.running for run in runs))
        with pytest.raises(Refused, match="seen alive"):
            client.attest(name, reason="guessing")
        vanishing.kill()
        fleet.start_worker(2)
        (tmp_path / "open").touch()
        assert [run.wait(30).outcome for run in runs] == ["held", "held"]
        with pytest.raises(NotFound, match=name):
            client.attest("another-host", reason="a typo")
        with pytest.raises(Refused, match="no restore"):
            client.attest(restore=True, reason="a mistake")
        attested = chordal(
            "attest", socket.gethostname(), "--reason", "deleted", "--json", fleet=fleet, expect=0
        ).json
        assert sorted(run for run, _ in attested["effects"]) == sorted(run.id for run in runs)
        wait_until(lambda: all(run.summary().outcome == "succeeded" for run in runs))
        assert client.history()[0]["action"] == "attest"


def test_an_acknowledged_conflict_leaves_the_queue_and_stays_in_the_errors(tmp_path):
    with Fleet(tmp_path, steps=[STEPS], lease=1.0, store=str(tmp_path / "store")) as fleet:
        client = fleet.client
        frozen = fleet.start_worker(CHORDAL_WITNESS=str(tmp_path / "elsewhere"))
        run = client.submit(paying("shop.slow_pay", tmp_path), run_id="late")
        wait_until((tmp_path / "at-gate").exists)
        frozen.signal_group(signal.SIGSTOP)
        fleet.start_worker()
        assert run.wait(30).outcome == "held"
        [result] = client.resolve(client.effects(), "failed", reason="given up")
        assert result.refusal is None and run.wait(30).outcome == "failed"
        seal(client.engine, run.id)
        (tmp_path / "open").touch()
        frozen.signal_group(signal.SIGCONT)
        wait_until(client.effects)
        assert "chordal resolve late pay --acknowledge" in chordal("effects", fleet=fleet).out
        chordal(
            "resolve",
            "late",
            "pay",
            "--acknowledge",
            "--reason",
            "refunded",
            "--by",
            "ops",
            fleet=fleet,
            expect=0,
        )
        assert client.effects() == []
        [conflict] = [error for error in run.status().errors if error["code"] == "CH-4111"]
        assert "acknowledged by ops: refunded" in conflict["message"]
        with pytest.raises(Refused, match="no open conflict"):
            run.acknowledge("pay", reason="again")


def test_a_second_signal_is_harmless_even_after_sealing(fleet):
    flow = Workflow("signalled")
    flow.wait("arrival", event="go")
    run = fleet.client.submit(flow)
    assert run.signal("go") and run.wait(30).outcome == "succeeded"
    assert seal(fleet.client.engine, run.id)
    assert not run.signal("go")


def test_attesting_for_a_restore_frees_the_runs_that_it_revived(tmp_path):
    with Fleet(tmp_path, steps=[STEPS], lease=1.0) as fleet:
        run = fleet.client.submit(paying("shop.probed_pay", tmp_path))
        ledger = fleet.client.engine.ledger
        ledger.recall(ledger.seen + 1000)
        (tmp_path / "open").touch()
        fleet.start_worker()
        assert run.wait(30).outcome == "held" and not (tmp_path / "paid").exists()
        assert fleet.client.attest(restore=True, reason="the old fleet is off").effects == [(run.id, "pay")]
        wait_until(lambda: run.summary().outcome == "succeeded")


def test_the_async_client_awaits_more_runs_than_it_has_threads(fleet):
    async def scenario():
        async with AsyncClient(settings=fleet.settings) as client:
            waiting = await client.submit(reviewing())
            idle = [asyncio.create_task(waiting.wait(60)) for _ in range(100)]
            runs = await asyncio.gather(*(client.submit(echoing(n="integer"), {"n": n}) for n in range(20)))
            assert [(await run.wait(60)).outputs["n"] for run in runs] == list(range(20))
            with pytest.raises(TimeoutError, match="still going"):
                await waiting.wait(0.01)
            with pytest.raises(NotFound):
                await client.run("nothing")
            await waiting.decide("review", {"approved": True})
            return await asyncio.gather(*idle)

    assert {status.outcome for status in asyncio.run(scenario())} == {"succeeded"}
