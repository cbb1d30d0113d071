"""Pushes payments through a moody bank while Redis fails over time after time, then checks its records.

There is a primary, two replicas and three Sentinels. Between the failovers come the faults of `soak.py`.
All the while a client submits small runs, and every run and outcome that it was told of must last.
"""

import argparse
import itertools
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from chaos.report import conclude, print_figures
from chaos.saboteur import SLOTS, Saboteur
from chaos.soak import IN_A_PROCESS, MoodyBank, pay_under_faults, too_few
from chordal import Client, NotFound, Unavailable, Workflow
from chordal_shared.ledger.fleet import epoch
from support.faults import PayingFleet, frozen
from support.proxy import Proxy
from support.replicated import WatchedRedis, sentinel_url
from support.servers import wait_until

SUBMIT_EVERY = 0.2


class ReplicatedFleet(PayingFleet):
    """Every other host reaches the Sentinels through proxies, so that its workers can miss a failover."""

    def __init__(self, folder, bank):
        servers, store = WatchedRedis(Path(folder) / "redis", proxied=True), str(Path(folder) / "store")
        super().__init__(folder, bank, redis=servers, store=store, lease=1.0, async_slots=IN_A_PROCESS)

    def __enter__(self):
        super().__enter__()
        self.sentinel_proxies = [self.enter_context(Proxy(each.port)) for each in self.redis.sentinels]
        proxied = sentinel_url(proxy.server_address[1] for proxy in self.sentinel_proxies)
        self._urls, self._url_of_host = itertools.cycle((proxied, self.redis.url)), {}
        return self

    def environment(self, **more):
        if (host := more.get("CHORDAL_WITNESS")) not in self._url_of_host:
            self._url_of_host[host] = next(self._urls)
        return super().environment(**{"CHORDAL_URL": self._url_of_host[host], **more})


class FailoverSaboteur(Saboteur):
    """No fault takes more than one of Redis's hosts for good, and all is mended before the next."""

    def __init__(self, fleet, seed, slots):
        super().__init__(fleet, seed, slots)
        self._redis, self.failovers = fleet.redis, 0

    def plan(self, failovers, others):
        """Every kind comes once before any comes again. The first two are those that lose the most."""
        worst = [self.kill_primary_while_replicas_lag, self.cut_off_primary]
        rest = [self.lose_host, self.freeze_primary, self.kill_primary_while_one_lags, self.force_failover]
        lesser = [
            *(self.kill_slot, self.kill_worker, self.kill_keeper, self.freeze_slot, self.freeze_worker),
            *(self.lose_replies, self.reset_links, self.stall_links, self.drop_messages, self.fill_redis),
            *(self.double_messages, self.kill_replica, self.hold_up_replicas, self.kill_every_worker),
        ]
        plan = list(itertools.islice(itertools.cycle(worst + rest), failovers))
        plan += itertools.islice(itertools.cycle(self._dice.sample(lesser, len(lesser))), others)
        return self._dice.sample(plan, len(plan))

    def strike(self, fault):
        primary = self._redis.primary()
        self.fleet.proxy = primary.proxy
        super().strike(fault)
        self._redis.mend()
        self.failovers += self._redis.primary() is not primary

    def kill_primary_while_replicas_lag(self):
        self._kill(self._lag(*self._redis.replicas()))

    def kill_primary_while_one_lags(self):
        self._kill(self._lag(self._dice.choice(self._redis.replicas())))

    def lose_host(self):
        """It had the primary, a Sentinel and a worker."""
        (primary := self._redis.primary()).kill()
        self._redis.sentinels[self._redis.servers.index(primary)].kill()
        self.kill_worker()
        self._await_successor(primary)

    def freeze_primary(self):
        with frozen((primary := self._redis.primary()).process.pid):
            self._await_successor(primary)

    def cut_off_primary(self):
        """Some workers go on reaching it, and hear nothing of its successor, while the others move on."""
        for proxy in self.fleet.sentinel_proxies:
            proxy.stall()
        self._await_successor(self._redis.cut_off())
        self._outlast_lease()
        for proxy in self.fleet.sentinel_proxies:
            proxy.heal()

    def force_failover(self):
        """The primary is well, and goes on taking writes."""
        primary = self._redis.primary()
        self._redis.force_failover(self._dice.choice(self._redis.sentinels), lambda: time.sleep(0.1))
        self._await_successor(primary)

    def kill_replica(self):
        self._dice.choice(self._redis.replicas()).kill()
        time.sleep(self._dice.uniform(0, self._lease))

    def hold_up_replicas(self):
        self._redis.hold_up(*self._redis.replicas())
        self._outlast_lease()

    def _lag(self, *replicas):
        """The bank stops dawdling, so that there is much to lose."""
        bank, primary = self.fleet.bank, self._redis.hold_up(*replicas)
        bank.pace += 40
        time.sleep(self._dice.uniform(0.5, 0.8))
        return primary

    def _kill(self, primary):
        primary.kill()
        self._await_successor(primary)

    def _await_successor(self, primary):
        successor = self._redis.promotion(primary)
        wait_until(lambda: successor.info()["connected_slaves"], "a replica to follow the new primary")


def submit_throughout(settings, enough):
    """Returns the runs that were accepted, each with the time at which it was said to have ended."""
    flow, told = Workflow("nothing"), {}
    flow.sink("end", after=flow.source("start"))
    with Client(settings=settings) as client:
        while not enough.wait(SUBMIT_EVERY):
            with suppress(Unavailable, NotFound):
                told[run_id := client.submit(flow).id] = None
                told[run_id] = client.run(run_id).wait(60).outcome
    return told


def forgotten(client, told):
    for run_id, outcome in told.items():
        try:
            now = client.run(run_id).summary().outcome
        except NotFound:
            yield f"{run_id} was accepted, and is missing"
        else:
            yield from [f"{run_id} was {outcome}, and is {now}"] * (outcome not in (None, now))


def soak_with_failovers(folder, count, failovers, others, seed, say=print, overlapping=True):
    """Returns the figures, and what was wrong."""
    bank, enough = MoodyBank(seed, moody=max(0.005, 10 / count)), threading.Event()
    with ReplicatedFleet(folder, bank) as fleet, ThreadPoolExecutor(1) as threads:
        saboteur = FailoverSaboteur(fleet, seed, 1 if overlapping else SLOTS)
        submitting = threads.submit(submit_throughout, fleet.settings, enough)
        try:
            plan = saboteur.plan(failovers, others)
            figures, wrongs = pay_under_faults(fleet, saboteur, count, plan, say, overlapping)
        finally:
            enough.set()
        missing = list(forgotten(fleet.client, told := submitting.result()))
        figures |= {"failovers": saboteur.failovers, "small runs accepted": len(told)}
        figures |= {"small runs lost": len(missing), "losses noticed": epoch(fleet.client.engine.ledger)}
        noticed = ["a failover lost writes that had been confirmed"] * bool(figures["losses noticed"])
        return figures, noticed + wrongs + missing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--payments", type=int, default=20_000)
    parser.add_argument("--failovers", type=int, default=24)
    parser.add_argument("--faults", type=int, default=28, help="of other kinds")
    parser.add_argument("--blocking", action="store_true", help="pay from plain steps, and not async ones")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", metavar="FOLDER", help="a new folder in which to keep the logs and data")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the fleet is stopped too.
    with tempfile.TemporaryDirectory(prefix="chordal-failovers-") as temporary:
        folder = Path(options.keep or temporary).resolve()
        figures, wrongs = soak_with_failovers(
            folder,
            options.payments,
            options.failovers,
            options.faults,
            options.seed,
            overlapping=not options.blocking,
        )
    print_figures(figures)
    return conclude(wrongs + too_few(figures, {"failovers": options.failovers}))


if __name__ == "__main__":
    sys.exit(main())
