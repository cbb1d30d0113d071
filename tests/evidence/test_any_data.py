"""No data of a step's or a client's may break the evidence. ODD_RUNS=500 makes it a long run."""

import json
import os
import random
from contextlib import suppress

import pytest
from prometheus_client import generate_latest

from chordal import Client, Refused, Workflow
from chordal.authoring.builder import Expr
from chordal.history.live import LiveView
from chordal.maintenance.monitoring.metrics import registry_for
from chordal_shared.model.lifecycle import ENDED
from evidence import odd_steps
from evidence.odd_steps import odd_name, odd_value
from support.evidence import NEVER
from support.fleet import Fleet
from support.servers import wait_until

COUNT = int(os.environ.get("ODD_RUNS", 25))
NODE_NAMES = ["config", "message", "inputs", "outputs", "text", "target", "effect", "notes", "reused"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    settings = {"store": str(folder / "store"), "seal_after": NEVER, "lease": 20, "durability": "relaxed"}
    with Fleet(folder, [odd_steps.__file__], redis={"appendonly": "no"}, **settings) as fleet:
        fleet.start_worker()
        yield fleet


def workflow(rng, seed):
    """Its nodes are named like fields of our records."""
    flow, (body, single, paying) = Workflow("odd"), rng.sample(NODE_NAMES, 3)
    start = flow.source("start", outputs=["v"])
    flow.task(
        body,
        rng.choice(["odd.plain", "odd.guarded"]),
        inputs={"seed": seed, "v": Expr("item")},
        outputs=["v"],
    )
    items = Expr("[start.v, 1, 2]")
    each = flow.for_each("each", items, body, max_iterations=3, on_item_failure="continue", outputs=["v"])
    one = flow.task(
        single, "odd.plain", inputs={"seed": seed}, outputs=["v"], cache=seed % 2 == 0, after=each
    )
    paid = flow.task(
        paying, "odd.guarded", inputs={"seed": seed}, outputs=["v"], after=each, idempotent=False
    )
    asked = flow.human("ask", inputs={"v": start["v"]}, outputs=["v"])
    signalled = flow.wait("gate", event="go", outputs=["v"])
    parts = {"a": each, "b": one, "c": paid, "d": asked, "e": signalled}
    flow.sink("end", inputs={name: node["v"] for name, node in parts.items()})
    return flow


def insist(rng, action):
    """Tries odd arguments until some are taken. The rest must be refused cleanly."""
    for _ in range(200):
        with suppress(Refused):
            return action(lambda: odd_value(rng))
    pytest.fail("nothing was taken")


def steer(rng, client, run):
    def outputs(odd):
        return rng.choice([{"v": odd()}, {"v": odd()}, {odd_name(rng): odd()}, odd()])

    for _ in range(3):
        with suppress(Refused):
            run.pause(odd_value(rng))
            insist(rng, lambda odd: run.summary().outcome in ENDED or run.unpause(odd()))
        with suppress(Refused):
            run.signal(rng.choice(["go", odd_value(rng)]), outputs(lambda: odd_value(rng)))
    cancels = rng.random() < 0.2

    def has_ended():
        with suppress(Refused):
            if cancels:
                run.cancel(odd_value(rng), compensate=rng.choice([True, False, 1, None, "no"]))
        with suppress(Refused):
            run.signal("go", {"v": odd_value(rng)})
        for question in client.inbox(run.id):
            with suppress(Refused):
                run.decide(question.operation, outputs(lambda: odd_value(rng)))
        for effect in client.effects(run.id) * 5:
            resolution = rng.choice(["committed", "failed", odd_value(rng)])
            given = outputs(lambda: odd_value(rng)) if resolution == "committed" else None
            with suppress(Refused):
                if effect.held:
                    run.resolve(effect.operation, resolution, given, reason=odd_value(rng))
        return run.summary().outcome in ENDED

    wait_until(has_ended, f"run {run.id!r} to end", timeout=60)


def check(client, run, folder):
    names = [name for name, _ in LiveView(client.engine, run.id).operations()]
    status, trace, logs = run.status(), run.trace(), run.logs()
    explained = [run.explain(name) for name in names]
    json.dumps([status.to_json(), trace, client.history(run.id)])
    live = next(listed for listed in client.runs() if listed.run == run.id)

    assert run.verify().problems == []
    sealed = next(listed for listed in client.runs() if listed.run == run.id)
    assert (sealed.sealed, sealed.outcome, sealed.by) == (True, status.outcome, live.by)
    # A step that was told to stop may report after the end.
    assert (run.trace()[: len(trace)], run.logs()[: len(logs)]) == (trace, logs)
    assert run.status().outputs == status.outputs
    assert [run.explain(name).state for name in names] == [one.state for one in explained]
    run.export(folder)
    assert client.verify(folder).problems == []
    assert client.diff(folder, run.id).same


@pytest.mark.parametrize("seed", range(COUNT))
def test_any_run_can_be_listed_sealed_verified_and_collected(seed, fleet, tmp_path, caplog):
    rng = random.Random(seed)
    flow = workflow(rng, seed)
    with insist(rng, lambda odd: Client(settings=fleet.settings, by=odd())) as client:

        def run_id(odd):
            return f"{seed}{name}" if isinstance(name := odd(), str) else name

        runs = [insist(rng, lambda odd: client.submit(flow, {"v": odd()}, run_id(odd)))]
        steer(rng, client, runs[0])
        check(client, runs[0], tmp_path / "first")
        if seed % 2 and runs[0].summary().outcome != "succeeded":
            runs.append(insist(rng, lambda odd: runs[0].resume(odd())))
            steer(rng, client, runs[1])
            check(client, runs[1], tmp_path / "second")
        insist(rng, lambda odd: runs[0].erase(odd()))
        assert runs[0].verify().problems == []
        assert b"chordal_losses_total 0.0" in generate_latest(registry_for(client.engine.ledger))
        done = client.gc(0, cache_older_than=0)

    assert (done.removed, done.notes) == ([run.id for run in runs], [])
    assert "cannot be read" not in caplog.text
