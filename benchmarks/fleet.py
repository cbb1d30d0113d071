"""A scratch fleet with default settings: durable Redis, task events, and a store for the evidence."""

import os
import sys
from pathlib import Path

from peers import common

from chordal import Client
from chordal_shared.settings import Settings

STEPS = Path(__file__).resolve().with_name("steps.py")


class Fleet(common.Scratch):
    def __init__(self, workers=common.WORKERS, slots=1, *, store=True, **environment):
        super().__init__()
        self._shape, self._store, self._environment = (workers, slots), store, environment

    def __enter__(self):
        super().__enter__()
        port = self.port()
        durable = ["--save", "", "--appendonly", "yes", "--appendfsync", "always"]
        self.redis = self.start(
            common.binary("redis-server"), "--bind", common.HOST, "--port", port, *durable, port=port
        )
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

    def ask_redis(self, *command):
        return self.client.engine.ledger.connection.call(*command)


def result_of(run):
    status = run.wait(1800)
    if status.outcome != "succeeded":
        raise AssertionError(f"{run.id} is {status.outcome}: {status.errors[:1]}")
    return status.outputs.get("result")
