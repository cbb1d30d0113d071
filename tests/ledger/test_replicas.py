"""A primary with replicas under Sentinels: nothing is told, sealed or sent that a failover could lose."""

import math
import random
import secrets
import socket
import subprocess
from contextlib import contextmanager
from functools import partial
from urllib.parse import quote

import pytest

from chordal import Client, Unavailable, Workflow
from chordal.client import status
from chordal.client.backup import back_up
from chordal.evidence.sealing import seal
from chordal.maintenance.monitoring.metrics import FleetCollector
from chordal.maintenance.monitoring.webhook import Webhook
from chordal_shared.ledger import fleet as fleet_record
from chordal_shared.ledger import streams
from chordal_shared.ledger.address import Address
from chordal_shared.ledger.connection import NoReplica
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.replication import read_replication
from chordal_shared.ledger.write import PrimaryChanged, Restored
from chordal_shared.settings import Settings
from support.cli import chordal, started
from support.flower import flower
from support.manual import acl_rules
from support.receiver import Receiver
from support.recording import RecordingFleet, fan_of_nodes
from support.remotes import certificate
from support.replicated import Server, WatchedRedis
from support.servers import free_port, require, wait_until


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    with WatchedRedis(tmp_path_factory.mktemp("redis"), proxied=True, down_after=2) as servers:
        yield servers


@pytest.fixture
def settings(watched):
    yield partial(Settings, url=watched.url, namespace=secrets.token_hex(4))
    watched.mend()


@contextmanager
def no_replica(watched):
    watched.hold_up(*watched.replicas())
    yield
    watched.mend()


def put(ledger, value, term=None):
    write = ledger.write()
    write.term = term
    write.set_fields(ledger.keys.shared, {"f": value})
    return ledger.apply(write)


def get(ledger):
    return ledger.fields(ledger.keys.shared, ["f"])[0]


def gauges(ledger):
    samples = (sample for metric in FleetCollector(ledger).collect() for sample in metric.samples)
    return {sample.name.removeprefix("chordal_"): sample.value for sample in samples}


def asking():
    flow = Workflow("asking")
    flow.human("ask", after=flow.source("start"))
    return flow


def test_neither_a_write_nor_its_repeat_nor_a_read_of_it_is_answered_until_a_replica_has_it(
    watched, settings
):
    writer, repeater, reader = (Ledger.open(settings(), patience=0) for _ in range(3))
    put(writer, "old")
    put(repeater, "old")
    with no_replica(watched):
        with pytest.raises(NoReplica, match="may yet take effect"):
            put(writer, "new")
        repeater._writer.id, repeater._writer.serial = writer._writer.id, writer._writer.serial - 1
        for ask in (lambda: put(repeater, "new"), lambda: get(reader), lambda: put(writer, "never")):
            with pytest.raises(NoReplica):
                ask()
    assert get(reader) == "new"


def test_with_no_replica_status_and_doctor_say_why_and_no_ending_gets_out(watched, settings, tmp_path):
    store = tmp_path / "store"
    with Client(settings=settings(store=str(store))) as client, Receiver() as receiver:
        engine, (going, ending) = client.engine, (client.submit(asking()) for _ in range(2))
        engine.store.join()
        connection = engine.ledger.connection
        careless = Client(settings=settings(durability="relaxed"))
        with no_replica(watched), careless:
            careless.run(ending.id).decide("ask")
            streams.add_notice(write := careless.engine.ledger.write(), "failed", ending.id)
            careless.engine.ledger.apply(write)
            connection.patience, before = 0, sorted(store.rglob("*.*"))
            assert "replica" in going.status().waiting_for[0]
            webhook = Webhook(engine.ledger, receiver.url)
            with pytest.raises(NoReplica):
                ending.poll()
            for periodic_task in (lambda: seal(engine, ending.id), webhook.run_once):
                with pytest.raises(NoReplica), connection.provisional():
                    periodic_task()
            assert (sorted(store.rglob("*.*")), receiver.seen) == (before, [])
            environment = client.settings.to_environment()
            checks = chordal("doctor", "--json", cwd=tmp_path, env=environment, expect=1).json["checks"]
            assert [check["status"] for check in checks if check["name"] == "replicas"] == ["problem"]
        connection.patience = 10
        assert (ending.poll().outcome, seal(engine, ending.id)) == ("succeeded", True)
        state = read_replication(connection)
        assert (state.shortage, state.needed_replicas, len(state.replicas), state.sentinels) == (
            None,
            1,
            2,
            3,
        )


def test_with_no_replica_an_unconfirmed_outcome_is_refused_with_the_reason(watched, settings, monkeypatch):
    monkeypatch.setattr(status, "_WAIT_FOR_A_REPLICA", 0)
    with Client(settings=settings()) as client, Client(settings=settings(durability="relaxed")) as careless:
        run = client.submit(asking())
        client.engine.ledger.connection.patience = math.inf
        with no_replica(watched):
            careless.run(run.id).decide("ask")
            with pytest.raises(NoReplica, match=r"cannot be confirmed.*until a replica is back"):
                run.status()


def test_the_metrics_and_liveness_tell_of_lost_replicas(watched, settings, tmp_path):
    ledger = Ledger.open(chosen := settings())
    wanted = {"replicas_live": 2, "replicas_known": 2, "replicas_needed": 1, "replication_stalled": 0}
    wanted |= {"sentinels_live": 3, "sentinels_known": 3, "ledger_up": 1}
    wait_until(lambda: wanted.items() <= gauges(ledger).items(), "every replica to have reported")
    with no_replica(watched):
        found = gauges(ledger)
        assert (found["ledger_up"], found["replication_stalled"]) == (1, 1)
        assert found["replication_lag_bytes"] > 0
        health = chordal("health", "--liveness", cwd=tmp_path, env=chosen.to_environment(), expect=0)
        assert "until a replica is back" in health.out
    assert gauges(ledger)["replication_stalled"] == 0


def test_a_backup_needs_no_replica_and_leaves_the_sentinels_none_to_remember(watched, settings, tmp_path):
    primary = watched.primary()
    with Client(settings=settings()) as client:
        client.engine.ledger.connection.patience = 0
        with no_replica(watched):
            primary.call("CONFIG", "SET", "rdb-key-save-delay", 1_000_000 // primary.call("DBSIZE"))
            back_up(client.engine, str(tmp_path))
            primary.call("CONFIG", "SET", "rdb-key-save-delay", 0)
            assert [sentinel.view()["num-slaves"] for sentinel in watched.sentinels] == ["2"] * 3


def test_a_snapshot_does_not_count_as_a_replica_and_liveness_waits_for_no_primary(tmp_path):
    with WatchedRedis(tmp_path, down_after=100) as servers:
        primary, settings = servers.primary(), Settings(url=servers.url)
        ledger = Ledger.open(settings)
        primary.call("CONFIG", "SET", "rdb-key-save-delay", 30_000_000)
        with socket.create_connection(("127.0.0.1", primary.port)) as fetcher:  # As `redis-cli --rdb` is.
            fetcher.sendall(b"REPLCONF rdb-only 1\r\n")
            fetcher.recv(100)
            fetcher.sendall(b"SYNC\r\n")
            wait_until(lambda: {s.view()["num-slaves"] for s in servers.sentinels} == {"3"}, "a third")
            ledger.connection.route.latest = None
            state = read_replication(ledger.connection)
            assert (len(state.replicas), state.known_replicas, state.needed_replicas) == (2, 2, 1)
        wait_until(lambda: not primary.info("persistence")["rdb_bgsave_in_progress"], "the snapshot to stop")
        primary.kill()
        with started("health", "--liveness", cwd=tmp_path, env=settings.to_environment()) as probe:
            assert probe.wait(timeout=35) == 0  # A client would wait for 40 s.


def test_a_failover_is_a_restore_only_if_it_lost_what_somebody_was_told(watched, settings):
    careful = Ledger.open(settings())
    careless, other = (Ledger.open(settings(namespace="careless", durability="relaxed")) for _ in range(2))
    put(careless, "kept")
    put(careful, "kept")
    term = careful.term
    primary = watched.hold_up(*watched.replicas())
    put(careless, "lost")
    with pytest.raises(Unavailable, match="changed while"), careful.connection.provisional():
        get(careful)
        primary.kill()
        watched.promotion(primary)
        careful.connection.confirm()
    with pytest.raises(PrimaryChanged):
        put(careful, "from an old read", term)
    assert (get(careful), fleet_record.epoch(careful)) == ("kept", 0)
    assert max(put(other, "more").writes for _ in range(5)) > careless.seen
    with pytest.raises(Restored):
        put(careless, "next")


@pytest.mark.parametrize("seed", range(3))
def test_a_count_is_found_lost_exactly_when_its_write_is_not_in_the_ledger_s_past(tmp_path, seed):
    dice = random.Random(seed)
    with Server(tmp_path, enable_debug_command="yes", appendfsync="no") as server, server.client() as raw:
        ledger = Ledger.open(Settings(url=server.url, durability="relaxed"))
        key, past, states = ledger.keys.fleet, (), {}

        def writer():
            made = Ledger(ledger.connection, ledger.settings)
            made._keeps_terms = True
            return made

        for _ in range(12):
            raw.execute_command("DEBUG CHANGE-REPL-ID")
            for _ in range(dice.randint(1, 4)):
                past += (put(writer(), "x").writes,)
                states[past] = raw.dump(key)
            raw.restore(key, 0, states[past := dice.choice(list(states))], replace=True)
        raw.execute_command("DEBUG CHANGE-REPL-ID")
        put(writer(), "x")
        present = raw.dump(key)
        for *_, count in states:
            raw.restore(key, 0, present, replace=True)
            writer().recall(count)
            assert fleet_record.epoch(ledger) == (count not in past)


@pytest.mark.parametrize(
    ("setting", "value", "cure"),
    [
        ("appendfsync", "everysec", "the replica at .* Set appendfsync always"),
        ("maxmemory-policy", "allkeys-lru", "the replica at .* may evict"),
        ("replica-priority", "0", "the same replica-priority"),
    ],
)
def test_a_replica_that_is_unfit_to_be_promoted_is_refused(watched, settings, setting, value, cure):
    replica = watched.replicas()[0]
    _, before = replica.call("CONFIG", "GET", setting)
    replica.call("CONFIG", "SET", setting, value)
    try:
        with pytest.raises(Unavailable, match=cure) as refusal:
            Ledger.open(settings())
    finally:
        replica.call("CONFIG", "SET", setting, before)
    assert refusal.value.code == "CH-1181"


@pytest.mark.parametrize(
    ("shape", "cure"),
    [
        ({"replicas": 1, "sentinels": 1}, "needs 2 replicas, and has 1"),
        ({"sentinels": 2}, "needs 3 Sentinels, and has 2"),
        ({"quorum": 3}, "Lower that to 2"),
        ({"replicas": 0, "sentinels": 1, "program": "redis-server"}, "Redis 7.2 or later"),
    ],
)
def test_a_set_up_that_could_not_lose_a_host_is_refused(tmp_path, shape, cure):
    if "program" in shape and b"v=7.0" not in subprocess.check_output([require("redis-server"), "--version"]):
        pytest.skip("redis-server is not 7.0")
    with WatchedRedis(tmp_path, **shape) as servers:
        with pytest.raises(Unavailable, match=cure):
            Ledger.open(Settings(url=servers.url))
        assert Ledger.open(Settings(url=servers.url, durability="relaxed")).fleet_id


def test_a_wrong_address_is_refused_at_once_with_what_to_write(watched):
    sentinel, primary = watched.sentinels[0], watched.primary()
    for url, cure in (
        (sentinel.url.removesuffix("/0"), "is a Sentinel"),
        (primary.url, "sentinel://HOST"),
        (watched.url + "x", "watches a master 'mainx'"),
        (f"sentinel://127.0.0.1:{free_port()}/main", "cannot use Redis"),
        (f"redis://127.0.0.1:{primary.port},127.0.0.1:{sentinel.port}", "not part of a cluster"),
    ):
        with pytest.raises(Unavailable, match=cure):
            Ledger.open(Settings(url=url))


def test_a_sentinel_url_gives_its_hosts_logins_and_tls():
    address = Address("sentinel://me:p%40ss@a,[::1]:7/main/2?ssl=true&sentinel_password=se%20cret")
    assert (address.shown, address.nodes) == ("sentinel://a,[::1]:7/main/2", [("a", 26379), ("::1", 7)])
    assert (address.is_tls, address.broker().url) == (True, "rediss://me:p%40ss@a:26379/2")
    assert address.sentinel_logins() == [{"username": None, "password": "se cret"}]


@pytest.mark.long
def test_a_chord_and_flower_follow_a_failover_with_passwords_tls_and_the_manual_s_rules(tmp_path):
    trusted = certificate(tmp_path).ca_file
    servers = WatchedRedis(
        tmp_path, tls=(trusted, tmp_path / "key.pem"), requirepass="admin", sentinel_password="other"
    )
    for server in servers.servers:
        server.file.write_text(f"{server.file.read_text()}user chordal on >secret {acl_rules()}\n")
    url = f"{servers.url.replace('//', '//chordal:secret@')}?ssl_ca_certs={quote(trusted)}"
    with RecordingFleet(tmp_path, redis=servers, url=url, sentinel_password="other") as fleet:
        for wrong, reason in ((url, "CHORDAL_SENTINEL_PASSWORD"), (f"{servers.url}?ssl=true", "certificate")):
            with pytest.raises(Unavailable, match=reason):
                Client(url=wrong).workers()
        fleet.start_worker()
        with flower(fleet=fleet) as site:
            (primary := servers.primary()).kill()
            servers.promotion(primary)

            def shows_a_chord_s_body():
                assert fleet.client.submit(fan_of_nodes(2, seconds=0.1)).wait(60).outputs == {"result": 3}
                return any(task["name"] == "fan.join" for task in site.get("/api/tasks").values())

            wait_until(shows_a_chord_s_body, "Flower to hear of a chord", timeout=60)
        assert "secret" not in fleet.logs()


def test_a_forced_failover_loses_nothing_for_a_writer_that_has_stopped_waiting_for_one_replica(
    watched, settings
):
    ledger = Ledger.open(settings())
    ledger.connection._lagging_until = math.inf  # As just after a replica has come back.
    confirmed = []

    def append():
        (write := ledger.write()).set_fields(ledger.keys.shared, {str(len(confirmed)): "made"})
        ledger.apply(write)
        confirmed.append(str(len(confirmed)))
        return ledger.connection.route.latest.primary

    first = append()
    watched.force_failover(watched.sentinels[0], append)
    wait_until(lambda: append() != first, "a write on the new primary")
    assert ledger.fields(ledger.keys.shared, confirmed) == ["made"] * len(confirmed)
