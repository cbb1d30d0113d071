import subprocess
from urllib.parse import quote

import pytest
import redis

from chordal import Client, Unavailable
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.settings import Settings
from support.flower import flower
from support.recording import RecordingFleet, fan_of_nodes
from support.servers import RedisServer, free_port, require, wait_until

ODD_PASSWORD = "p@ss/w rd;#?"


def runs_a_chord(fleet):
    run = fleet.client.submit(fan_of_nodes(2, seconds=0.02))
    fleet.start_worker()
    return run.wait(60).outputs == {"result": 3}


@pytest.mark.parametrize("durability", ["strict", "relaxed", "stated"])
def test_a_server_that_may_evict_is_always_refused(durability):
    with RedisServer(maxmemory_policy="allkeys-lru") as server, pytest.raises(Unavailable, match="may evict"):
        Ledger.open(Settings(url=server.url, durability=durability))


@pytest.mark.parametrize("config", [{"appendfsync": "everysec"}, {"appendonly": "no"}])
def test_a_server_that_is_not_durable_needs_to_be_accepted(config):
    with RedisServer(**config) as server:
        for durability in ("strict", "stated"):
            with pytest.raises(Unavailable, match="not durable"):
                Ledger.open(Settings(url=server.url, durability=durability))
        assert Ledger.open(Settings(url=server.url, durability="relaxed")).fleet_id


def test_a_server_that_will_not_tell_needs_the_operator_s_word():
    with RedisServer() as server:
        server.client().execute_command("ACL SETUSER default -config")
        with pytest.raises(Unavailable, match="CHORDAL_DURABILITY=stated"):
            Ledger.open(Settings(url=server.url))
        assert Ledger.open(Settings(url=server.url, durability="stated")).fleet_id


@pytest.mark.parametrize(
    "url", ["redis://:hunter2@127.0.0.1:{port}/0", "redis://:hunter2/x@127.0.0.1:{port}"]
)
def test_no_error_shows_the_password(url):
    with pytest.raises(Unavailable) as caught:
        Client(url.format(port=free_port())).workers()
    assert "hunter2" not in str(caught.value)


def test_a_password_with_odd_characters_reaches_the_ledger_and_the_broker(tmp_path):
    fleet = RecordingFleet(tmp_path, redis={"requirepass": ODD_PASSWORD})
    url = fleet.redis.url.replace("//", f"//:{quote(ODD_PASSWORD, safe='')}@")
    fleet.settings = Settings(url=url, witness=str(tmp_path / "witness"), sweep=False)
    with fleet:
        assert runs_a_chord(fleet)


def test_celery_s_own_variables_do_not_redirect_a_worker(tmp_path, monkeypatch):
    for name in ("CELERY_BROKER_URL", "CELERY_BROKER_READ_URL", "CELERY_RESULT_BACKEND"):
        monkeypatch.setenv(name, f"redis://127.0.0.1:{free_port()}/0")
    with RecordingFleet(tmp_path, sweep=False) as fleet:
        assert runs_a_chord(fleet)


def test_namespaces_keep_fleets_apart(tmp_path):
    with RecordingFleet(tmp_path, namespace="one") as fleet:
        with Client(settings=Settings(url=fleet.redis.url, namespace="two")) as other:
            foreign = other.submit(fan_of_nodes(2))
            assert runs_a_chord(fleet)
            assert foreign.summary().progress.done == 0
        assert {key.split(b":")[1] for key in fleet.redis.client().scan_iter()} == {b"one", b"two"}


def test_tls_works_and_its_certificate_is_checked(tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [require("openssl"), *request.split(), "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    tls = {"tls_port": port, "tls_cert_file": certificate, "tls_key_file": key, "tls_auth_clients": "no"}
    url = f"rediss://127.0.0.1:{port}/0"
    trusting = f"{url}?ssl_cert_reqs=required&ssl_ca_certs={quote(str(certificate))}"
    with RecordingFleet(tmp_path, redis=tls, url=trusting, sweep=False) as fleet:
        with flower(fleet=fleet) as site:
            assert runs_a_chord(fleet)
            wait_until(
                lambda: site.get("/api/tasks") and site.get("/api/workers"), "Flower to hear the worker"
            )
        with pytest.raises(Unavailable, match="certificate verify failed"):
            Client(url).workers()
        from chordal.engine.dispatch.app import make_app

        with pytest.raises(Exception, match="certificate verify failed"):
            make_app(Settings(url=url)).connection_for_write().ensure_connection(max_retries=0)


def test_a_lone_server_behind_a_sentinel_needs_relaxed_durability_and_then_works(tmp_path):
    port = free_port()
    url = f"sentinel://127.0.0.1:{free_port()},127.0.0.1:{port}/main/0"
    with RecordingFleet(tmp_path, url=url, durability="relaxed", sweep=False) as fleet:
        config = tmp_path / "sentinel.conf"
        config.write_text(
            f"bind 127.0.0.1\nport {port}\nsentinel monitor main 127.0.0.1 {fleet.redis.port} 1\n"
        )
        sentinel = subprocess.Popen(
            [require("redis-server"), config, "--sentinel"], stdout=subprocess.DEVNULL
        )
        fleet.callback(sentinel.wait)
        fleet.callback(sentinel.kill)

        def answers():
            try:
                return redis.Redis.from_url(f"redis://127.0.0.1:{port}").ping()
            except redis.ConnectionError:
                return False

        wait_until(answers, "the sentinel")
        with pytest.raises(Unavailable, match="CHORDAL_DURABILITY=relaxed"):
            Client(url).workers()
        assert runs_a_chord(fleet)
