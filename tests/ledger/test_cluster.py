"""A namespace lives on one shard of a cluster, and follows it."""

import importlib.util
import threading
from collections import Counter

import pytest

from chordal import Unavailable
from chordal_shared.ledger import fleet as fleet_record
from chordal_shared.ledger import runs
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.settings import Settings
from support.faults import PayingFleet, frozen, payments
from support.fleet import Fleet
from support.manual import acl_rules
from support.recording import RecordingFleet, fan_of_nodes
from support.replicated import RedisCluster
from support.servers import ROOT, free_port, wait_until

PAYOUTS = ROOT / "examples" / "payouts"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    cluster = RedisCluster(folder)
    for server in cluster.servers:
        server.file.write_text(f"user chordal on >secret {acl_rules()}\n")
    url = cluster.url.replace("//", "//chordal:secret@")
    with RecordingFleet(folder, redis=cluster, url=url, store=str(folder / "store")) as fleet:
        yield fleet


def keys_by_node(cluster):
    return [server.call("KEYS", "*") for server in cluster.servers]


def test_every_key_is_on_one_shard_and_chords_run_before_and_after_it_moves(fleet):
    cluster, worker = fleet.redis, fleet.start_worker()
    assert fleet.client.submit(fan_of_nodes(2, seconds=0.1)).wait(60).outputs == {"result": 3}
    run = fleet.client.submit(fan_of_nodes(4, seconds=0.2))
    with cluster.moving():
        wait_until(lambda: "being moved" in worker.log.read_text(), "the worker to notice")
    assert run.wait(60).outputs == {"result": 10}
    assert (fleet.operations_called(run), run.verify().intact) == (["b0", "b1", "b2", "b3", "join"], True)
    (keys,) = filter(None, keys_by_node(cluster))
    assert all(key.startswith("chordal:{default}:") for key in keys)
    assert fleet_record.epoch(fleet.client.engine.ledger) == 0
    worker.kill()


def test_no_script_and_no_scan_runs_on_half_a_namespace(fleet):
    ledger = Ledger.open(Settings(url=fleet.redis.servers[2].url, namespace="half"), patience=0)
    ids = {str(number) for number in range(3000)}
    ledger.connection.batch([("HSET", ledger.keys.run(run_id), "f", 1) for run_id in ids])
    scanning = runs.live_ids(ledger)
    found = {next(scanning)}
    with fleet.redis.moving("half"):
        for attempt in (lambda: ledger.apply(ledger.write()), lambda: next(runs.live_ids(ledger))):
            with pytest.raises(Unavailable, match="being moved"):
                attempt()
    ledger.connection.patience = 10
    assert found.union(scanning) == ids


def test_a_cluster_is_found_through_any_node_that_is_up_and_has_one_database(fleet):
    nodes = f"127.0.0.1:{free_port()},127.0.0.1:{fleet.redis.servers[1].port}"
    assert Ledger.open(Settings(url=f"redis://{nodes}")).fleet_id == fleet.client.engine.ledger.fleet_id
    with pytest.raises(Unavailable, match="cannot use Redis"):
        Ledger.open(Settings(url=f"redis://{nodes}/3"))


@pytest.mark.long
def test_the_payouts_example_finishes_while_its_slot_is_moved(tmp_path):
    spec = importlib.util.spec_from_file_location("example_bank", PAYOUTS / "bank.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    cluster, store = RedisCluster(tmp_path, replicas=1), str(tmp_path / "store")
    with (
        module.Bank() as bank,
        Fleet(tmp_path, [PAYOUTS / "payouts.py"], cluster, store=store, lease=15) as fleet,
    ):
        threading.Thread(target=bank.serve_forever, daemon=True).start()
        fleet.callback(bank.shutdown)
        fleet.start_worker(BANK_URL=bank.url)
        run = fleet.client.submit(PAYOUTS / "payouts.hxml", {"day": "2027-01-02"})
        paid_at_each_move = []
        for number in range(3):
            wait_until(lambda: len(bank.payments) > 20 + 40 * number, "payments", 60)  # noqa: B023
            paid_at_each_move.append(len(bank.payments))
            if number == 1:
                cluster.move_at_once()
            else:
                with cluster.moving():
                    pass
        assert (run.wait(120).outcome, run.verify().intact, fleet.client.effects()) == ("succeeded", True, [])
        assert Counter(Counter(payment["to"] for payment in bank.payments).values()) == {1: 200}
        assert max(paid_at_each_move) < 200


@pytest.mark.long
def test_payments_go_on_through_a_shard_s_failovers_and_the_loss_of_the_node_in_the_url(tmp_path):
    cluster = RedisCluster(tmp_path, replicas=2)
    with PayingFleet(tmp_path, redis=cluster) as fleet:
        fleet.start_worker(2, CHORDAL_URL=cluster.shard_of()[0].url)
        run = fleet.client.submit(payments("settled", 4), {"items": [0] * 1000})

        def fail_over(primary):
            wait_until(lambda: cluster.shard_of()[0] is not primary, "a promotion")
            paid = len(fleet.bank.payments)
            wait_until(lambda: len(fleet.bank.payments) > paid + 50, "more payments")

        wait_until(lambda: len(fleet.bank.payments) > 100, "payments")
        primary, replica, _ = cluster.shard_of()
        replica.call("CLUSTER", "FAILOVER")
        fail_over(primary)
        primary.kill()
        primary.start()
        wait_until(lambda: replica.info()["connected_slaves"] == 2, "it to be a replica again")
        with frozen(replica.process.pid):
            fail_over(replica)
        assert run.wait(240).outcome == "succeeded"
        assert len(set(paid := fleet.bank.paid(run))) == len(paid) == 1000
        assert fleet_record.epoch(fleet.client.engine.ledger) == 0
