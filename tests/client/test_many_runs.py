"""Submitting and waiting for many runs at once."""

import asyncio
import inspect
import re
import threading

import pytest

from chordal import AsyncClient, Client, NotFound, Refused, Run, Unavailable, Workflow
from chordal.client import submitting
from chordal.client.asynchronous import AsyncRun, AsyncSelection
from chordal.client.selection import Selection
from chordal.engine.admission import FULL
from chordal.evidence.sealing import seal, seal_all
from chordal_shared.ledger.connection import Connection
from chordal_shared.ledger.durability import read_info
from support.fleet import Fleet


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """With no worker: these workflows have no step."""
    folder = tmp_path_factory.mktemp("many")
    with Fleet(folder, store=str(folder / "store"), durability="relaxed") as fleet:
        fleet.client.engine.store.join()
        yield fleet


def echo(name="echo", *, waits=False):
    flow = Workflow(name)
    start = flow.source("start", outputs={"n": "integer"})
    flow.sink("end", inputs={"n": start["n"]}, after=flow.wait("gate", event="go") if waits else start)
    return flow


def numbers(count):
    return [{"n": n} for n in range(count)]


@pytest.fixture
def round_trips(monkeypatch):
    made, batch = [], Connection.batch

    def counted(self, commands, **options):
        made.append(commands)
        return batch(self, commands, **options)

    monkeypatch.setattr(Connection, "batch", counted)
    return made


def test_many_runs_share_round_trips_and_keep_their_order(fleet, round_trips):
    runs = fleet.client.submit_many(echo(), iter(numbers(350)))
    assert len({run.id for run in runs}) == 350
    assert [status.outputs["n"] for status in fleet.client.wait_many(runs, 30)] == list(range(350))
    assert len(round_trips) < 40
    assert fleet.client.submit_many(echo(), []) == fleet.client.wait_many([]) == []


def test_the_status_of_an_ended_run_takes_one_round_trip(fleet, round_trips):
    run = fleet.client.submit(echo(), {"n": 7})
    round_trips.clear()
    assert (run.wait().outputs, run.status().outputs, len(round_trips)) == ({"n": 7}, {"n": 7}, 2)


def test_repeating_many_starts_only_those_that_are_missing(fleet):
    client, ids = fleet.client, [f"again-{n}" for n in range(5)]
    client.submit_many(echo("again"), numbers(2), ids[:2])
    seal(client.engine, ids[0])
    assert [run.id for run in client.submit_many(echo("again"), numbers(5) * 2, ids * 2)] == ids * 2
    assert sorted(listed.run for listed in client.runs(workflow="again")) == ids


@pytest.mark.parametrize(
    ("inputs", "run_ids", "message"),
    [
        ([{"n": 1}, {"n": "two"}], None, r"inputs\[1\].*'n'.*no run was started"),
        ([{"n": 1}, {"n": 2}, 3], None, r"inputs\[2\].*are a int"),
        ({"n": 1}, None, "must be a list with the inputs of each run, and is a dict"),
        (numbers(2), ["one"], "2 inputs and 1 run ids"),
        (numbers(2), "ab", "`run_ids` must be a list"),
        (numbers(2), ["good", "bad\n"], r"inputs\[1\].*control characters"),
        (numbers(2), ["twice", "twice"], r"inputs\[1\].*other inputs at position 0"),
        (numbers(2), ["free", "taken"], r"inputs\[1\].*'taken' already exists with another workflow"),
    ],
)
def test_if_one_is_refused_none_starts(fleet, inputs, run_ids, message):
    fleet.client.submit(echo(), {"n": 0}, "taken")
    with pytest.raises(Refused, match=message):
        fleet.client.submit_many(echo("refused"), inputs, run_ids)
    assert fleet.client.runs(workflow="refused") == []


def test_a_submission_that_is_cut_short_can_be_repeated_with_its_ids(fleet, monkeypatch):
    client, ledger = fleet.client, fleet.client.engine.ledger
    client.submit(echo("cut"), {"n": -1})
    writers = iter([ledger.apply_many, lambda writes: [Unavailable("Redis is away")] * len(writes)])
    with monkeypatch.context() as patch, pytest.raises(Unavailable, match="first 100 of 150") as caught:
        patch.setattr(ledger, "apply_many", lambda writes: next(writers)(writes))
        client.submit_many(echo("cut"), numbers(150))
    client.submit_many(echo("cut"), numbers(150), caught.value.run_ids)
    assert len(client.runs(workflow="cut", limit=None)) == 151


def test_an_input_that_nothing_can_store_is_refused_before_any_run_starts(tmp_path):
    flow = Workflow("texts")
    flow.source("start", outputs={"text": "string"})
    with Fleet(tmp_path, max_value_bytes=100_000, durability="relaxed") as fleet:
        with pytest.raises(Refused, match=r"inputs\[1\]: input 'text', of 100,002 bytes"):
            fleet.client.submit_many(flow, [{"text": ""}, {"text": "x" * 100_000}])
        assert fleet.client.runs() == []


def test_many_runs_wait_for_room_in_redis(fleet, monkeypatch):
    engine, call = fleet.client.engine, fleet.client.engine.ledger.connection.call
    seal_all(engine)
    used = int(read_info(engine.ledger.connection, "memory")["used_memory"])
    call("CONFIG", "SET", "maxmemory", int((used + 1_500_000) / FULL))
    pauses = []
    monkeypatch.setattr(submitting.time, "sleep", lambda _: pauses.append(seal_all(engine)))
    try:
        with Client(settings=fleet.settings) as client:
            assert len(client.submit_many(echo(), numbers(1000))) == 1000 and pauses
    finally:
        call("CONFIG", "SET", "maxmemory", 0)


def test_waiting_for_many_names_those_that_go_on_or_do_not_exist(fleet):
    client = fleet.client
    runs = client.submit_many(echo(waits=True), numbers(3))
    runs[0].signal("go")
    with pytest.raises(TimeoutError, match=f"{runs[1].id}.*as are 1 more"):
        client.wait_many(runs, 0.01)
    with pytest.raises(NotFound, match="nothing"):
        client.wait_many([*runs, "nothing"])
    seal(client.engine, runs[0].id)
    threading.Timer(0.05, client.select(runs[1].id, runs[2].id).cancel).start()
    assert [one.outcome for one in client.wait_many(runs, 30)] == ["succeeded", "cancelled", "cancelled"]


def test_waiting_for_many_notices_a_run_that_comes_to_be_held(fleet):
    ledger, (run,) = fleet.client.engine.ledger, fleet.client.submit_many(echo(waits=True), numbers(1))
    hold = ("HSET", ledger.keys.run(run.id), "=held", 1, "=waiting", 0)
    threading.Timer(0.05, ledger.connection.call, hold).start()
    assert fleet.client.wait_many([run])[0].outcome == "held"


def test_coroutines_share_round_trips_and_fail_alone(fleet, round_trips):
    async def one(client, flow, n):
        run = await client.submit(flow, {"n": "bad" if n == 5 else n})
        return (await run.wait(60)).outputs["n"]

    async def scenario():
        async with AsyncClient(settings=fleet.settings) as client:
            flow = echo()
            return await asyncio.gather(*(one(client, flow, n) for n in range(600)), return_exceptions=True)

    results = asyncio.run(scenario())
    assert isinstance(results.pop(5), Refused) and results == [n for n in range(600) if n != 5]
    assert len(round_trips) < 80


def test_cancelling_a_coroutine_stops_no_run_and_no_other_wait(fleet):
    client = AsyncClient(settings=fleet.settings)

    async def submit_and_leave():
        async with client:
            task = asyncio.create_task(client.submit(echo(waits=True), {"n": 1}, "kept"))
            await asyncio.sleep(0)
            task.cancel()

    async def wait_twice():
        run = await client.run("kept")
        with pytest.raises(TimeoutError, match="still going"):
            await client.wait_many([run], 0.01)
        first, second = (asyncio.create_task(run.wait()) for _ in range(2))
        await asyncio.sleep(0)
        first.cancel()
        await run.signal("go")
        more = await client.submit_many(echo(), numbers(2))
        return [await second, await run.wait(0), *await client.wait_many(more)]

    asyncio.run(submit_and_leave())
    assert [status.outputs["n"] for status in asyncio.run(wait_twice())] == [1, 1, 0, 1]


@pytest.mark.parametrize(
    ("plain", "twin"), [(Client, AsyncClient), (Run, AsyncRun), (Selection, AsyncSelection)]
)
def test_every_call_has_a_coroutine_with_the_same_parameters(plain, twin):
    def parameters(method):
        return [(one.name, one.kind, one.default) for one in inspect.signature(method).parameters.values()]

    plain_only = {
        "follow",
        "follow_logs",
        "read",
        "require_node",
        "timeout_error",
        "find_question",
        "find_effect",
    }
    for name, method in inspect.getmembers(plain, inspect.isfunction):
        if name[0] != "_" and name not in plain_only:
            assert inspect.iscoroutinefunction(getattr(twin, name))
            assert parameters(getattr(twin, name)) == parameters(method)


def test_a_coroutine_gives_runs_that_can_be_awaited(fleet):
    async def scenario():
        async with AsyncClient(settings=fleet.settings) as client:
            first = await client.submit(echo(waits=True), {"n": 1}, budget=3, group="awaited")
            await (await client.select(first.id)).cancel()
            planned = await first.continuation("fork", inputs={"n": 2})
            assert not planned.forecast.conflict
            await (second := await planned.start()).cancel()
            await (third := await second.resume()).signal("go")
            return await third.result(30), await third.status()

    result, status = asyncio.run(scenario())
    assert (result, status.group, status.budget) == ({"n": 2}, "awaited", {"cost": 3})


TYPED_USE = """
from chordal import AsyncClient

async def use(client: AsyncClient) -> str:
    run = await client.submit("flow.hxml", {}, group="team")
    await client.submit("flow.hxml", grup="team")  # wrong
    await client.submit_many("flow.hxml", [{}], budget=[])  # wrong
    await run.cancel(compensate="yes")  # wrong
    await run.cancle()  # wrong
    await (await client.select(all=True)).pause(7)  # wrong
    (await (await run.fork()).status()).outcom  # wrong
    (await run.items("each"))[0].errors  # wrong
    return (await client.runs(limit=1))[0].run + (await client.run("id")).id
"""


@pytest.mark.long
def test_mypy_sees_the_coroutines(tmp_path):
    (file := tmp_path / "use.py").write_text(TYPED_USE)
    report = pytest.importorskip("mypy.api").run(["--strict", "--follow-imports=silent", str(file)])[0]
    wrong = {number for number, line in enumerate(TYPED_USE.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"use\.py:(\d+): error", report))) == wrong, report
