import json
import signal
import socket
import time

import pytest

from chordal.maintenance.heartbeat import read_heartbeats
from support.operating import OperatedFleet, single
from support.servers import wait_until


@pytest.fixture
def fleet(tmp_path):
    with OperatedFleet(tmp_path) as fleet:
        yield fleet


def health(fleet):
    return [sign.healthy for sign in read_heartbeats(fleet.settings)]


def becomes(fleet, *expected):
    wait_until(lambda: health(fleet) == list(expected), f"health to be {expected}", timeout=60)


def test_a_worker_is_healthy_idle_or_busy_and_not_once_it_stops_consuming(fleet, monkeypatch):
    assert fleet.chordal("health").returncode == 1
    worker = fleet.start_worker()
    becomes(fleet, True)
    fleet.wait_for_starts(run := fleet.client.submit(single("ops.gate")))
    until = time.monotonic() + 6.5  # Longer than a poll and a heartbeat last.
    wait_until(lambda: health(fleet) != [True] or time.monotonic() > until, "time to pass")
    result = fleet.chordal("health")
    assert (result.returncode, result.stdout) == (0, f"worker {worker.process.pid} is consuming\n")
    assert fleet.chordal("health", "--namespace", "other").returncode == 1
    with monkeypatch.context() as another_container:
        another_container.setattr(socket, "gethostname", lambda: "elsewhere")
        assert health(fleet) == []

    fleet.open_gate(run)
    control = fleet.client.engine.publisher.app.control
    control.cancel_consumer("default")
    becomes(fleet, False)
    assert control.ping(timeout=5, limit=1)
    result = fleet.chordal("health", "--json")
    assert (result.returncode, json.loads(result.stdout)["healthy"]) == (1, False)
    worker.process.kill()
    becomes(fleet)


def test_health_is_lost_with_redis_and_comes_back_with_it(fleet):
    fleet.start_worker(wait=False)
    reconciler = fleet.start_reconciler()
    becomes(fleet, True, True)
    fleet.redis.kill()
    becomes(fleet, False, False)
    fleet.redis.start()
    becomes(fleet, True, True)
    reconciler.signal_group(signal.SIGKILL)
    becomes(fleet, True)
