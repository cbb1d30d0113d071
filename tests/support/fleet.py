"""A real fleet for tests: a durable Redis, and worker processes each in a process group of its own."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from chordal import Client
from chordal_shared.settings import Settings
from support.servers import RedisServer, wait_until


def is_keeper(process):
    """A forked keeper has its worker's command line, and a spawned one has Python's name."""
    return process.name() == "chordal-keeper" or "chordal_workers.runtime.keeper" in process.cmdline()


class Worker:
    def __init__(self, process, log):
        self.process, self.log = process, log

    def signal_group(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        """SIGKILL the whole process group."""
        self.signal_group(signal.SIGKILL)
        self.process.wait()

    def terminate(self, timeout=30):
        """SIGTERM the main process, and return its exit status once it has drained."""
        self.process.terminate()
        return self.process.wait(timeout)

    def slots(self):
        """The pool's processes."""
        children = [c for c in psutil.Process(self.process.pid).children() if c.status() != "zombie"]
        return [child for child in children if not is_keeper(child)]


class Fleet(ExitStack):
    """`with Fleet(tmp_path, steps=[file]) as fleet`. Keywords are settings, but for `redis`.

    That is the configuration of its Redis, or something from `support.replicated` to take its place.
    """

    def __init__(self, folder, steps=(), redis=None, **settings):
        super().__init__()
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.steps = [str(step) for step in steps]
        is_config = redis is None or isinstance(redis, dict)
        self.redis = RedisServer(self.folder / "redis", **(redis or {})) if is_config else redis
        defaults = {"url": self.redis.url, "lease": 2.0, "witness": str(self.folder / "witness")}
        self.settings = Settings(**{**defaults, **settings})
        self.workers = []

    def __enter__(self):
        self.enter_context(self.redis)
        self.client = self.enter_context(Client(settings=self.settings, by="tester"))
        return self

    def __exit__(self, kind, *details):
        if kind is not None:
            print(self.logs(), file=sys.stderr)
        return super().__exit__(kind, *details)

    def environment(self, **more):
        """For a `chordal` command or a worker that is to join this fleet."""
        return {**os.environ, **self.settings.to_environment(), **more}

    def start_worker(self, slots=1, queues=(), steps=None, wait=True, **environment):
        command = [sys.executable, "-m", "chordal_workers", "-c", str(slots)]
        command += [f"--steps={step}" for step in (self.steps if steps is None else steps)]
        command += [f"--queue={queue}" for queue in queues]
        worker = self._start("worker", command, environment)
        if wait:
            self.wait_for(worker)
        return worker

    def start_reconciler(self):
        return self._start("reconciler", [sys.executable, "-m", "chordal", "reconciler"], {})

    def _start(self, kind, command, environment):
        log = self.folder / f"{kind}-{len(self.workers)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=self.environment(**environment),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        worker = Worker(process, log)
        self.workers.append(worker)
        self.callback(worker.kill)
        return worker

    def start_workers(self, count, slots=1, **options):
        workers = [self.start_worker(slots, wait=False, **options) for _ in range(count)]
        for worker in workers:
            self.wait_for(worker)
        return workers

    def wait_for(self, worker):
        def ready():
            log = worker.log.read_text()
            assert worker.process.poll() is None, log
            return "is ready" in log

        wait_until(ready, "a worker to start", timeout=90)

    def written(self, name):
        """The JSON lines that steps have appended to a file in this folder, but for a half-written one."""
        path = self.folder / name
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def logs(self):
        return "".join(f"--- {worker.log.name}\n{worker.log.read_text()[-6000:]}" for worker in self.workers)
