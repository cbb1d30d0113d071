"""A fleet with a bank, whose workers reach Redis through a proxy, and the faults that can befall it."""

import os
import re
import shutil
import signal
from contextlib import contextmanager, suppress

import psutil

from chordal import Workflow
from chordal.authoring.builder import Expr
from support.bank import Bank
from support.fleet import Fleet, is_keeper
from support.proxy import Proxy
from support.servers import ROOT, wait_until

STEPS = ROOT / "tests/faults/steps_that_pay.py"
LEASE = 1.5


class PayingFleet(Fleet):
    def __init__(self, folder, bank=None, **settings):
        super().__init__(folder, steps=[STEPS], **{"lease": LEASE, **settings})
        self.bank = bank or Bank()

    def __enter__(self):
        super().__enter__()
        self.enter_context(self.bank)
        self.proxy = self.enter_context(Proxy(self.redis.port))
        self.keys = self.client.engine.ledger.keys
        self.call = self.client.engine.ledger.connection.call
        return self

    def environment(self, **more):
        bank = {"BANK_PORT": str(self.bank.port), "BANK_SETTLE": str(self.bank.settle)}
        return super().environment(**{"CHORDAL_URL": self.proxy.url, **bank, **more})

    def pay(self, impl, options=None, **config):
        """A run of the one node `pay`."""
        flow = Workflow("payment")
        pay = flow.task("pay", impl, outputs={"receipt": "string"}, config=config, **(options or {}))
        flow.sink("end", inputs={"receipt": pay["receipt"]})
        return self.client.submit(flow)

    def at_gate(self, run, count=1):
        """The processes whose steps wait there."""
        wait_until(lambda: len(self.bank.asked(run, "gate")) >= count, "steps to reach the gate")
        return [request["pid"] for request in self.bank.asked(run, "gate")]

    def worker_of(self, pid):
        return next(worker for worker in self.workers if worker.process.pid == os.getpgid(pid))

    def message_lists(self):
        return self.keys.all_messages(("default",))

    def restart_redis(self):
        self.redis.kill()
        self.redis.start()

    @contextmanager
    def redis_full(self):
        self.call("CONFIG", "SET", "maxmemory", 1)
        try:
            yield
        finally:
            self.call("CONFIG", "SET", "maxmemory", 0)

    def back_up(self):
        self.call("SAVE")
        shutil.copy(self.redis.folder / "dump.rdb", self.folder / "backup.rdb")

    def restore(self):
        """As docs/how-to/back-up-and-restore.md says."""
        self.redis.kill()
        shutil.rmtree(self.redis.folder / "appendonlydir")
        shutil.copy(self.folder / "backup.rdb", self.redis.folder / "dump.rdb")
        self.redis.config["appendonly"] = "no"
        self.redis.start()
        self.redis.config["appendonly"] = "yes"
        with self.redis.client() as server:
            server.config_set("appendonly", "yes")
            rewriting = ("aof_rewrite_in_progress", "aof_rewrite_scheduled")
            wait_until(lambda: not any(map(server.info("persistence").get, rewriting)), "the rewrite")


def payments(impl, concurrency, **config):
    """Pays each of the input `items`. Its outputs are `receipts` and `failed`."""
    flow = Workflow("payments")
    start = flow.source("start", outputs={"items": "array<json>"})
    inputs = {"fault": Expr("item")} if impl == "plain" else {}
    pay = flow.task("pay", impl, inputs=inputs, outputs=["receipt"], config=config)
    options = {
        "max_concurrency": concurrency,
        "on_item_failure": "continue",
        "outputs": ["receipt", "failed"],
    }
    each = flow.for_each("each", start["items"], pay, max_iterations=10**6, **options)
    flow.sink("end", inputs={"receipts": each["receipt"], "failed": each["failed"]})
    return flow


def name_of(worker):
    return re.search(r"worker (\S+) is ready", worker.log.read_text())[1]


def keeper_of(worker):
    def find():
        with suppress(psutil.Error):
            children = psutil.Process(worker.process.pid).children()
            return next(filter(is_keeper, children), None)

    return wait_until(find, "a keeper")


@contextmanager
def frozen(pid):
    """A negative id is a process group's."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def outlast(fleet, seconds):
    """Until the ledger's clock has moved on that far."""
    until = fleet.client.engine.ledger.now() + seconds
    wait_until(lambda: fleet.client.engine.ledger.now() > until)


def events(run, name):
    return [event for event in run.trace() if event.get("event") == name]


def verdicts(run):
    return [event["verdict"] + " final" * event.get("final", False) for event in events(run, "verdict")]


def ended(run, timeout=60):
    """Unlike `run.wait`, this waits through a hold."""
    wait_until(lambda: run.summary().result, f"{run.id} to end", timeout)
    return run.status()
