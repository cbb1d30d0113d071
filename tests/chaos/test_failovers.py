import time
from contextlib import suppress

import pytest
import redis

from chaos.failovers import soak_with_failovers
from support.faults import PayingFleet, frozen, payments
from support.replicated import WatchedRedis
from support.servers import wait_until

GOES_ON_WITHIN = 5.0


def is_primary(server):
    with suppress(redis.ConnectionError):  # Sentinel closes a server's connections as it changes its role.
        return server.info()["role"] == "master"


@pytest.mark.long
@pytest.mark.timeout(300)
def test_a_short_soak_with_lagging_replicas_and_a_cut_off_primary_loses_nothing(tmp_path):
    figures, wrongs = soak_with_failovers(
        tmp_path, count=240, failovers=2, others=0, seed=1, overlapping=False
    )
    assert wrongs == []
    assert (figures["paid once"] + figures["reported as not paid"], figures["failovers"]) == (240, 2)
    assert figures["small runs accepted"]


@pytest.mark.long
@pytest.mark.parametrize("fault", ["killed", "frozen", "cut off"])
def test_work_goes_on_soon_after_a_promotion(tmp_path, fault):
    """With the default lease, and Sentinels that look round no more often than they do by default."""
    servers = WatchedRedis(tmp_path / "redis", down_after=5, hasty=False, proxied=True)
    with PayingFleet(tmp_path, redis=servers, lease=15) as fleet:
        busy, _ = (
            fleet.start_worker(CHORDAL_URL=servers.url),
            fleet.start_worker(queues=["idle"], CHORDAL_URL=servers.url),
        )
        run = fleet.client.submit(payments("settled", 2), {"items": [0] * 600})
        wait_until(lambda: len(fleet.bank.payments) > 50, "payments")

        def seconds_until_work_goes_on(primary):
            successors = [server for server in servers.servers if server is not primary]
            wait_until(lambda: any(map(is_primary, successors)), "a promotion")
            promoted, paid = time.monotonic(), len(fleet.bank.paid(run))
            # The idle worker is blocked on the old primary, and so is this client.
            assert fleet.pay("settled", {"queue": "idle"}).wait(60).outcome == "succeeded"
            wait_until(lambda: len(fleet.bank.paid(run)) > paid + 2, "more payments")
            return time.monotonic() - promoted

        primary = servers.cut_off() if fault == "cut off" else servers.primary()
        if fault == "frozen":
            with frozen(primary.process.pid):
                seconds = seconds_until_work_goes_on(primary)
        else:
            if fault == "killed":
                primary.kill()
            seconds = seconds_until_work_goes_on(primary)
        print(f"the primary was {fault}, and work went on {seconds:.1f} s after the promotion")
        assert run.wait(240).outcome == "succeeded", busy.log.read_text()
        assert len(set(paid := fleet.bank.paid(run))) == len(paid) == 600
        assert seconds < GOES_ON_WITHIN
