import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client import generate_latest

from chordal.engine.latency import Latencies
from chordal.maintenance.monitoring.metrics import registry_for
from chordal.maintenance.monitoring.reporting import require_extras
from chordal.maintenance.monitoring.webhook import Webhook
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.settings import BadSetting, Settings
from support.receiver import Receiver
from support.servers import RedisServer, wait_until


@pytest.fixture
def redis():
    with RedisServer() as redis:
        yield redis


@pytest.fixture
def ledger(redis):
    return Ledger.open(Settings(url=redis.url), patience=0)


def post(ledger, *runs, at="*"):
    for run in runs:
        ledger.connection.call(
            "XADD", ledger.keys.notices, at, "kind", "failed", "run", run, "operation", "pay"
        )


def drain(ledger, url):
    hook = Webhook(ledger, url)

    def is_empty():
        hook.run_once()
        return not ledger.connection.call("XLEN", ledger.keys.notices)

    wait_until(is_empty, "the notices to go")


def runs_in(bodies):
    return [json.loads(body)["run"] for body in bodies]


@pytest.mark.parametrize("status", [0, 302, 404, 429, 503])
def test_a_notice_is_sent_again_until_it_is_taken(ledger, status, caplog):
    post(ledger, "a", "b")
    with Receiver(status) as receiver:
        drain(ledger, receiver.url + "/hidden")
    assert (runs_in(receiver.seen), runs_in(receiver.taken)) == (["a", "a", "b"], ["a", "b"])
    assert receiver.seen[0] == receiver.seen[1]
    assert "trying again" in caplog.text
    assert "hidden" not in caplog.text


def test_a_notice_that_is_rejected_or_stale_is_counted_and_holds_up_no_other(ledger):
    post(ledger, "stale", at="1-0")
    post(ledger, "rejected", "fine")
    with Receiver(400) as receiver:
        drain(ledger, receiver.url)
    assert runs_in(receiver.seen) == ["rejected", "fine"]
    assert registry_for(ledger).get_sample_value("chordal_dropped_total", {"kind": "webhook"}) == 2


@pytest.mark.parametrize("status", [403, 500])
def test_a_notice_that_is_refused_again_is_kept_and_holds_up_no_other(ledger, status):
    post(ledger, "awkward", "fine")
    with Receiver(status, status, 200, status) as receiver:
        assert Webhook(ledger, receiver.url).finish(time.monotonic() + 60)
    assert runs_in(receiver.taken) == ["fine", "awkward"]
    assert receiver.seen[0] == receiver.seen[-1]


def test_a_notice_that_raises_holds_up_no_other(ledger):
    class Fussy(Webhook):
        def deliver(self, entry):
            assert entry.fields["run"] != "damaged"
            super().deliver(entry)

    post(ledger, "damaged", "fine")
    with Receiver() as receiver:
        hook = Fussy(ledger, receiver.url)
        wait_until(lambda: hook.run_once() is not None and receiver.taken)
    assert runs_in(receiver.taken) == ["fine"]


def test_many_senders_send_each_notice_once_and_in_order(ledger):
    runs = [str(number) for number in range(60)]
    post(ledger, *runs)
    with Receiver() as receiver, ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: drain(ledger, receiver.url), range(4)))
    assert runs_in(receiver.seen) == runs


def test_a_sender_that_dies_leaves_its_notice_to_another(ledger):
    class Dying(Webhook):
        def deliver(self, entry):
            raise SystemExit

    post(ledger, "a")
    with Receiver() as receiver:
        with pytest.raises(SystemExit):
            Dying(ledger, receiver.url).run_once()
        Webhook(ledger, receiver.url).run_once()
        turn = ledger.keys.relaying("webhook")
        assert (receiver.seen, ledger.connection.call("PTTL", turn) > 0) == ([], True)
        ledger.connection.call("PEXPIRE", turn, 1)
        drain(ledger, receiver.url)
    assert runs_in(receiver.taken) == ["a"]


def test_a_run_id_cannot_make_a_mention_in_a_chat(ledger):
    post(ledger, "<!channel>")
    with Receiver() as receiver:
        drain(ledger, receiver.url)
    body = json.loads(receiver.taken[0])
    assert (body["run"], body["text"]) == ("<!channel>", "Run &lt;!channel&gt; failed (at pay).")


def test_timings_survive_a_write_that_fails_and_ride_at_most_once_a_second(ledger):
    latencies = Latencies()
    for seconds in (0.001, 0.002, 5000):
        latencies.observe("a:b", seconds)
    assert latencies.share(ledger.write())
    write = ledger.write()
    assert latencies.share(write)
    ledger.apply(write)
    latencies.shared()
    latencies.observe("a:b", 1)
    assert not latencies.share(ledger.write())
    read = registry_for(ledger).get_sample_value
    buckets = [
        read("chordal_step_seconds_bucket", {"step": "a:b", "le": le}) for le in ("0.001", "3600.0", "+Inf")
    ]
    assert (buckets, read("chordal_step_seconds_sum", {"step": "a:b"})) == ([1, 2, 3], 5000.003)


def test_with_redis_down_the_metrics_say_so(redis, ledger):
    redis.kill()
    assert generate_latest(registry_for(ledger)).splitlines()[2:] == [b"chordal_ledger_up 0.0"]


def test_traces_without_the_extra_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk", None)
    with pytest.raises(BadSetting, match="`otel` extra"):
        require_extras(Settings(otlp_endpoint="http://collector.test"))
