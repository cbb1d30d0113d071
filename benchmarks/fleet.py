"""A scratch fleet with default settings: durable Redis, task events, and a store for the evidence."""

import os
import sys
import time
from pathlib import Path

import psutil
import replicas
from peers import common

from chordal import Client
from chordal_shared.ledger.durability import read_info
from chordal_shared.settings import Settings

STEPS = Path(__file__).resolve().with_name("steps.py")


class Fleet(common.Scratch):
    def __init__(
        self, workers=common.WORKERS, slots=1, *, store=True, delay=0, replicated=False, **environment
    ):
        super().__init__()
        self._shape, self._store, self._environment = (workers, slots), store, environment
        self._delay, self._replicated = delay, replicated

    def __enter__(self):
        super().__enter__()
        self.servers, url = replicas.start(self) if self._replicated else self._start_redis()
        self.redis = self.servers[0]
        store = str(self.dir / "store") if self._store else None
        self.settings = Settings(url=url, store=store, witness=str(self.dir / "witness"))
        self.environment = {**os.environ, **self.settings.to_environment(), **self._environment}
        count, slots = self._shape
        command = [sys.executable, "-m", "chordal_workers", "--steps", STEPS, "-c", slots]
        self.workers = [self.start(*command, env=self.environment) for _ in range(count)]
        log = self.dir / "log"
        common.wait_until(lambda: log.read_text().count("is ready") == count, "the workers")
        self.client = self.enter_context(Client(settings=self.settings))
        return self

    def _start_redis(self):
        port, program = self.port(), common.binary("redis-server")
        server = self.start(program, "--bind", common.HOST, "--port", port, *replicas.DURABLE, port=port)
        return [server], f"redis://{common.HOST}:{self.delayed(port, self._delay)}/0"

    def result(self, document, inputs=None):
        return result_of(self.client.submit(document, inputs))

    def processor_seconds(self):
        """What the client, Redis and the workers have used so far."""
        servers, workers = [psutil.Process(server.pid) for server in self.servers], self._worker_processes()
        return {
            "client": time.process_time(),
            "redis": sum(sum(server.cpu_times()[:4]) for server in servers),
            "workers": sum(sum(process.cpu_times()[:4]) for process in workers),
        }

    def workers_megabytes(self):
        """The memory of all the workers' processes. A page that several share counts once."""
        sizes = (process.memory_full_info() for process in self._worker_processes())
        return sum(getattr(size, "pss", size.rss) for size in sizes) >> 20

    def workers_resident_megabytes(self):
        """Returns a quick way to read their memory, in which a shared page counts for each process."""
        processes = self._worker_processes()
        return lambda: sum(process.memory_info().rss for process in processes) >> 20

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
