"""A scratch fleet with default settings: durable Redis, task events, and a store for the evidence."""

import os
import sys
import time
from pathlib import Path

import psutil
from peers import common

from chordal import Client
from chordal_shared.ledger.durability import read_info
from chordal_shared.settings import Settings

STEPS = Path(__file__).resolve().with_name("steps.py")


class Fleet(common.Scratch):
    def __init__(self, workers=common.WORKERS, slots=1, *, store=True, delay=0, **environment):
        super().__init__()
        self._shape, self._store, self._environment = (workers, slots), store, environment
        self._delay = delay

    def __enter__(self):
        super().__enter__()
        port = self.port()
        durable = ["--save", "", "--appendonly", "yes", "--appendfsync", "always"]
        self.redis = self.start(
            common.binary("redis-server"), "--bind", common.HOST, "--port", port, *durable, port=port
        )
        port = self.delayed(port, self._delay)
        store = str(self.dir / "store") if self._store else None
        self.settings = Settings(
            url=f"redis://{common.HOST}:{port}/0", store=store, witness=str(self.dir / "witness")
        )
        self.environment = {**os.environ, **self.settings.to_environment(), **self._environment}
        count, slots = self._shape
        command = [sys.executable, "-m", "chordal_workers", "--steps", STEPS, "-c", slots]
        self.workers = [self.start(*command, env=self.environment) for _ in range(count)]
        log = self.dir / "log"
        common.wait_until(lambda: log.read_text().count("is ready") == count, "the workers")
        self.client = self.enter_context(Client(settings=self.settings))
        return self

    def result(self, document, inputs=None):
        return result_of(self.client.submit(document, inputs))

    def processor_seconds(self):
        """What the client, Redis and the workers have used so far."""
        redis, workers = psutil.Process(self.redis.pid), self._worker_processes()
        return {
            "client": time.process_time(),
            "redis": sum(redis.cpu_times()[:4]),
            "workers": sum(sum(process.cpu_times()[:4]) for process in workers),
        }

    def workers_megabytes(self):
        """The memory of all the workers' processes. A page that several share counts once."""
        sizes = (process.memory_full_info() for process in self._worker_processes())
        return sum(getattr(size, "pss", size.rss) for size in sizes) >> 20

    def redis_megabytes(self):
        return round(int(read_info(self.client.engine.ledger.connection, "memory")["used_memory"]) / 2**20, 1)

    def _worker_processes(self):
        parents = [psutil.Process(worker.pid) for worker in self.workers]
        return [process for parent in parents for process in (parent, *parent.children(recursive=True))]

    def ask_redis(self, *command):
        return self.client.engine.ledger.connection.call(*command)


def result_of(run):
    return result_in(run.wait(1800))


def result_in(status):
    if status.outcome != "succeeded":
        raise AssertionError(f"{status.run} is {status.outcome}: {status.errors[:1]}")
    return status.outputs.get("result")
