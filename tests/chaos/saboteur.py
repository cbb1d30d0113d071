"""The faults of the soak. Each is over when its method returns, though the fleet may still be recovering."""

import itertools
import queue
import random
import signal
import threading
import time
from contextlib import suppress

import psutil

from chordal import NotFound, Refused
from chordal_shared.ledger import metrics
from support.faults import frozen, keeper_of, name_of
from support.servers import wait_until

WORKERS = 2
SLOTS = 4


class Saboteur:
    def __init__(self, fleet, seed, slots=SLOTS):
        self._slots = slots
        self.fleet, self.struck, self.verdicts_before_restore = fleet, 0, None
        self._dice, self._lease = random.Random(seed), fleet.settings.lease
        self._host_names = (str(fleet.folder / f"host-{number}") for number in itertools.count())
        self._hosts, self._vanished = {}, []
        self._start([next(self._host_names) for _ in range(WORKERS)])

    def plan(self, count):
        """Every kind but the restore comes once before any comes again."""
        kinds = [
            *(self.kill_slot, self.kill_worker, self.kill_every_worker, self.kill_keeper, self.drain_worker),
            *(self.freeze_slot, self.freeze_worker, self.freeze_worker_and_restart_redis, self.vanish_host),
            *(self.kill_redis, self.freeze_redis, self.fill_redis, self.wake_slot_beside_its_successor),
            *(
                self.lose_replies,
                self.reset_links,
                self.stall_links,
                self.drop_messages,
                self.double_messages,
            ),
        ]
        rounds = [self._dice.sample(kinds, len(kinds)) for _ in range(count // len(kinds) + 1)]
        return list(itertools.islice(itertools.chain(*rounds), count))

    def strike(self, fault):
        fault()
        self.struck += 1
        self.attest(at_once=True)

    def attest(self, at_once=False):
        """An operator's word for the hosts that vanished, once the fleet has stopped expecting them."""
        for name, since in list(self._vanished):
            wait = since + 2 * self._lease - time.monotonic()
            if wait < 0 or not at_once:
                time.sleep(max(wait, 0))
                with suppress(Refused):
                    with suppress(NotFound):
                        self.fleet.client.attest(name, reason="the soak removed its host")
                    self._vanished.remove((name, since))

    def verdicts(self):
        names = {"Committed verdicts": "verdicts:committed", "final Absent verdicts": "verdicts:absent_final"}
        counters = metrics.by_workflow(self.fleet.client.engine.ledger).values()
        return {what: sum(each.get(name, 0) for each in counters) for what, name in names.items()}

    def kill_slot(self):
        with suppress(psutil.NoSuchProcess):
            self._slot().kill()

    def kill_worker(self):
        self._start([self._stop(self._worker())])

    def kill_every_worker(self):
        self._start([self._stop(worker) for worker in list(self._hosts)])

    def kill_keeper(self):
        keeper_of(self._worker()).kill()

    def drain_worker(self):
        (worker := self._worker()).signal_group(signal.SIGTERM)
        worker.process.wait(120)
        self._start([self._stop(worker)])

    def vanish_host(self):
        self._stop(worker := self._worker())
        self._vanished.append((name_of(worker), time.monotonic()))
        self._start([next(self._host_names)])

    def freeze_slot(self):
        with suppress(ProcessLookupError), frozen(self._slot().pid):
            self._outlast_lease()

    def freeze_worker(self):
        with frozen(-self._worker().process.pid):
            self._outlast_lease()

    def freeze_worker_and_restart_redis(self):
        with frozen(-self._worker().process.pid):
            self.fleet.restart_redis()
            self._outlast_lease()

    def wake_slot_beside_its_successor(self):
        """A slot is frozen just before its call, and wakes when the next attempt is about to make its own."""
        bank, starts = self.fleet.bank, queue.SimpleQueue()
        first, overtaken, woken = {}, threading.Event(), threading.Event()

        def on_start(request):
            is_fenced = request["run"].startswith("fenced") or request.get("fenced")
            if is_fenced and first.setdefault("request", request) is request:
                starts.put(request["pid"])
                woken.wait()
            elif first and request["key"] == first["request"]["key"]:
                overtaken.set()
                time.sleep(self._lease)

        bank.on_start = on_start
        with suppress(queue.Empty, ProcessLookupError), frozen(starts.get(timeout=10)):
            overtaken.wait(20)
        woken.set()
        bank.on_start = lambda request: None

    def kill_redis(self):
        self.fleet.redis.kill()
        time.sleep(self._dice.uniform(0, 1.5 * self._lease))
        self.fleet.redis.start()

    def freeze_redis(self):
        with frozen(self.fleet.redis.process.pid):
            self._outlast_lease()

    def fill_redis(self):
        with self.fleet.redis_full():
            time.sleep(self._dice.uniform(0.2, 1.5 * self._lease))

    def lose_replies(self):
        self.fleet.proxy.doomed += [b'"take"', b"READY>RUNNING", b"RUNNING>SUCCEEDED", b"verdict"] * 3

    def reset_links(self):
        self.fleet.proxy.reset()

    def stall_links(self):
        self.fleet.proxy.stall()
        time.sleep(self._dice.uniform(0, self._lease))
        self.fleet.proxy.heal()

    def drop_messages(self):
        self.fleet.call("DEL", *self.fleet.message_lists())

    def double_messages(self):
        for name in self.fleet.message_lists():
            if messages := self.fleet.call("LRANGE", name, 0, -1):
                self.fleet.call("RPUSH", name, *messages)

    def restore_backup(self):
        fleet = self.fleet
        fleet.back_up()
        paid, deadline = len(fleet.bank.payments), time.monotonic() + 15
        wait_until(lambda: len(fleet.bank.payments) > paid + 10 or time.monotonic() > deadline)
        self.verdicts_before_restore = self.verdicts()
        hosts = [self._stop(worker) for worker in list(self._hosts)]
        fleet.restore()
        self._start(hosts)
        fleet.client.attest(restore=True, reason="the soak stopped every worker first")

    def _outlast_lease(self):
        time.sleep(self._dice.uniform(1.2, 2.5) * self._lease)

    def _worker(self):
        return self._dice.choice(list(self._hosts))

    def _slot(self):
        return self._dice.choice(wait_until(self._worker().slots, "a slot"))

    def _stop(self, worker):
        worker.kill()
        return self._hosts.pop(worker)

    def _start(self, hosts):
        for host in hosts:
            self._hosts[self.fleet.start_worker(self._slots, wait=False, CHORDAL_WITNESS=host)] = host
        for worker in self._hosts:
            self.fleet.wait_for(worker)
