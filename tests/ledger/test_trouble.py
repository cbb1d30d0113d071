"""A Redis that is unsafe, full, short of replicas, or that keeps something from its user."""

import time

import pytest

from chordal import Client, Refused, Unavailable, Workflow
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.settings import Settings
from support.cli import chordal
from support.faults import LEASE, PayingFleet, ended, events, payments
from support.fleet import Fleet
from support.servers import RedisServer, free_port, wait_until


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with PayingFleet(folder, store=str(folder / "store")) as fleet:
        fleet.start_worker(slots=2)
        yield fleet


def tell(server, command):
    with server.client() as client:
        return client.execute_command(*command.split())


def asking(*inputs):
    flow = Workflow("asking")
    flow.human("ask", after=flow.source("start", outputs=dict.fromkeys(inputs, "string")))
    return flow


@pytest.mark.parametrize("durability", ["strict", "stated"])
@pytest.mark.parametrize(
    ("commands", "reason"),
    [
        (["CONFIG SET no-appendfsync-on-rewrite yes"], "no-appendfsync-on-rewrite yes"),
        (["CONFIG SET replica-read-only no", "REPLICAOF 127.0.0.1 {port}"], "is a replica"),
        (["CONFIG SET appendonly no", "ACL SETUSER default -config"], "appendonly no"),
    ],
)
def test_a_server_that_can_lose_an_acknowledged_write_is_refused(server, durability, commands, reason):
    Ledger.open(Settings(url=server.url))
    for command in commands:
        tell(server, command.format(port=free_port()))
    with pytest.raises(Unavailable, match=reason):
        Ledger.open(Settings(url=server.url, durability=durability))
    assert Ledger.open(Settings(url=server.url, durability="relaxed")).fleet_id


def test_a_server_that_sentinel_watches_is_refused_under_its_own_address_too(server):
    with server.client() as client, client.pubsub() as sentinel:
        sentinel.subscribe("__sentinel__:hello")
        sentinel.get_message(timeout=10)
        with pytest.raises(Unavailable, match="watched by Sentinel"):
            Ledger.open(Settings(url=server.url))


def test_nothing_is_written_to_a_server_that_has_stopped_being_durable(server):
    with Client(settings=Settings(url=server.url, lease=0.1)) as client:
        client.submit(asking())
        tell(server, "CONFIG SET appendfsync everysec")
        time.sleep(0.1)
        with pytest.raises(Unavailable, match="not durable"):
            client.submit(asking())
        assert len(client.runs()) == 1


@pytest.mark.parametrize(
    ("trouble", "cure"),
    [
        ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0"),
        ("ACL SETUSER default -evalsha", "ACL SETUSER default +evalsha"),
        ("REPLICAOF 127.0.0.1 {port}", "REPLICAOF NO ONE"),
    ],
)
def test_a_slot_waits_for_redis_with_its_receipt_in_hand(fleet, trouble, cure):
    run = fleet.pay("blind", before="gate")
    fleet.at_gate(run)
    slots = fleet.workers[0].slots()
    tell(fleet.redis, trouble.format(port=free_port()))
    fleet.bank.open_gate(run)
    wait_until(lambda: fleet.bank.paid(run), "the payment")
    time.sleep(LEASE / 2)
    tell(fleet.redis, cure)
    assert (ended(run).outcome, events(run, "lost"), fleet.workers[0].slots()) == ("succeeded", [], slots)


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("ACL SETUSER default -info", "'info'"),
        ("ACL SETUSER default resetchannels", "PSUBSCRIBE"),
        ("ACL SETUSER default resetchannels &chordal:*", "celery.pidbox"),
        ("ACL SETUSER default -xadd", "XADD"),
    ],
)
def test_a_worker_and_doctor_name_what_redis_s_user_lacks(server, tmp_path, command, named):
    tell(server, command)
    for words, status in (("doctor",), 1), (("worker", "-c", 1), 2):
        result = chordal(*words, "--url", server.url, cwd=tmp_path, expect=status)
        assert named in result.out + result.err and "Traceback" not in result.err


def test_the_rules_that_the_refusal_gives_are_enough(tmp_path):
    with PayingFleet(tmp_path) as fleet:
        rules = "resetkeys ~chordal:default:* &* +@all -@dangerous +info +config|get"
        tell(fleet.redis, f"ACL SETUSER default {rules}")
        fleet.start_worker()
        assert ended(fleet.client.submit(payments("blind", 2), {"items": [1, 2]})).outcome == "succeeded"


def test_a_command_that_a_write_needs_is_missed_before_half_of_one_is_made(server):
    tell(server, "ACL SETUSER default -rpush")
    with Client(server.url) as client:
        with pytest.raises(Unavailable, match="RPUSH"):
            client.submit(asking())
        assert client.runs() == []


def test_doctor_finds_a_redis_that_takes_no_writes(server, tmp_path):
    Ledger.open(Settings(url=server.url))
    tell(server, "CONFIG SET min-replicas-to-write 1")
    assert "NOREPLICAS" in chordal("doctor", "--url", server.url, cwd=tmp_path, expect=1).out


def test_a_run_is_cancelled_and_sealed_while_redis_is_full_and_no_other_moves(fleet):
    paying = fleet.pay("blind", before="gate")
    fleet.at_gate(paying)
    flow = Workflow("wide")
    flow.for_each("each", list(range(2500)), flow.human("ask"), max_iterations=2500, max_concurrency=2500)
    wide, other = fleet.client.submit(flow), fleet.client.submit(asking())
    wait_until(lambda: wide.summary().progress.waiting == 2500, "the loop to start")
    with fleet.redis_full():
        fleet.bank.open_gate(paying)
        for run in (wide, paying):
            run.cancel("it is too large")
        assert [ended(run).outcome for run in (wide, paying)] == ["cancelled"] * 2
        assert paying.status().nodes["pay"] == "SUCCEEDED"
        wait_until(lambda: not fleet.call("EXISTS", fleet.keys.run(wide.id)), "the run to be sealed", 60)
        link = fleet.client.engine.ledger.connection
        patience, link.patience = link.patience, 0
        with pytest.raises(Unavailable, match="maxmemory"):
            other.decide("ask")
        link.patience = patience


def test_an_oversized_input_is_refused_and_leaves_nothing(tmp_path):
    with Fleet(tmp_path, max_value_bytes=50_000) as fleet, fleet.redis.client() as server:
        fleet.client.workers()
        before = set(server.keys())
        with pytest.raises(Refused) as refusal:
            fleet.client.submit(asking("a", "b"), {"a": "x" * 20_000, "b": "x" * 60_000})
        assert (refusal.value.code, set(server.keys())) == ("CH-4105", before)


def test_the_values_of_a_run_that_is_never_created_expire_and_those_of_one_that_is_do_not(tmp_path):
    with Fleet(tmp_path) as fleet:
        engine = fleet.client.engine
        engine.blobs.put("never", b'"text"')
        fleet.client.submit(asking("a"), {"a": "x" * 20_000}, "made")
        never, made = (
            engine.ledger.connection.call("TTL", engine.ledger.keys.blobs(i)) for i in ("never", "made")
        )
        assert (never > 0, made) == (True, -1)
