"""What every peer benchmark shares: arguments, scratch servers, timing and checking.

Every workload is built from two steps, ``add(x, y)`` and ``total(values)``:

    chain    add(0, 1) -> add(prev, 1) -> ...                       n steps
    fan      root = add(0, 1) -> add(root, i) for i < n -> total    n + 2 steps
    calls    the same as fan, but each of the n first awaits 0.1 s, as an API call would
    blocking the same as fan, but each of the n first blocks its thread for 0.01 s
    payments the same as fan, but each of the n first awaits 0.01 s and must not be repeated
    diamond  a = add(x, 1) -> add(a, 1), add(a, 2) -> total         4 steps

``small`` is n diamonds at once, ``latency`` n diamonds one at a time, and ``sustained`` n diamonds
with a few hundred under way at any time, until all are in long-term storage.

A peer supplies ``chain(n)``, ``fan(n)`` and ``diamonds(inputs)``; the last one
submits a diamond per input, all at once, and returns their results in order.
One that can overlap steps in a process also supplies ``calls(n)`` and ``blocking(n)``.
"""

import argparse
import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

HOST = "127.0.0.1"
WORKERS = 2
PAUSE = 0.1
BRIEF_PAUSE = 0.01
OVERLAP = 2500
"""How many waiting steps a worker process may hold, where that has to be bounded."""
THREADS = 100
SIZES = {
    "chain": 1000,
    "fan": 10_000,
    "calls": 10_000,
    "blocking": 5000,
    "payments": 2000,
    "small": 500,
    "sustained": 30_000,
    "latency": 50,
}
FANS = ("fan", "calls", "blocking", "payments")


def parser(doc, *, can_delay=False):
    p = argparse.ArgumentParser(description=doc)
    p.add_argument("workload", choices=SIZES)
    p.add_argument("n", nargs="?", type=int)
    if can_delay:
        p.add_argument("--delay", type=int, default=0, metavar="MS", help="of a round trip to the server")
    return p


def binary(name):
    return shutil.which(name) or sys.exit(f"{name} is not on PATH; see docs/reference/performance.md")


def wait_until(ready, what, timeout=90):
    deadline = time.monotonic() + timeout
    while not ready():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.05)


class Scratch(ExitStack):
    """A temporary directory and the processes started in it, all gone on exit."""

    def __enter__(self):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
        self.dir = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="peer-")))
        self.log = self.enter_context(open(self.dir / "log", "a+"))
        self.push(self._show_log_on_error)
        self._ports = set()
        return self

    def port(self):
        while True:
            with socket.socket() as s:
                s.bind((HOST, 0))
                if (port := s.getsockname()[1]) not in self._ports:
                    self._ports.add(port)
                    return port

    def delayed(self, target, milliseconds):
        """Return a port that leads to `target`, and makes each round trip take that much longer."""
        if not milliseconds:
            return target
        port = self.port()
        self.start(
            sys.executable, Path(__file__).with_name("delay.py"), port, target, milliseconds, port=port
        )
        return port

    def start(self, *command, port=None, env=None, stop=signal.SIGTERM, **popen):
        """Start a process and, if given a port, wait until it listens there."""
        process = subprocess.Popen(
            [str(part) for part in command],
            cwd=self.dir,
            env={**os.environ, "PYTHONPATH": str(Path(__file__).resolve().parent), **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=self.log,
            start_new_session=True,
            **popen,
        )
        self.callback(self._stop, process, stop)

        def listening():
            if process.poll() is not None:
                raise RuntimeError(f"{command[0]} exited with {process.returncode}")
            with socket.socket() as s:
                return s.connect_ex((HOST, port)) == 0

        if port:
            wait_until(listening, command[0])
        return process

    @staticmethod
    def _stop(process, sig):
        process.send_signal(sig)
        with suppress(subprocess.TimeoutExpired):
            process.wait(2)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def _show_log_on_error(self, error, *_):
        if error:
            self.log.seek(0)
            print(self.log.read()[-3000:], file=sys.stderr)


def measure(peer, args, chain, fan, diamonds, sizes=None, warm=20, observing=None, sustained=None, **fans):
    """Warm up, time one workload from submission to result, check it, print one JSON line.

    `observing(workload)` is entered round the timed part, and gives more figures for the line.
    """
    workload, fans["fan"] = args.workload, fan
    if workload in FANS and workload not in fans:
        sys.exit(f"{peer} has no workload {workload!r}")

    def run(workload, n):
        start = time.perf_counter()
        if workload == "chain":
            got, want = chain(n), n
        elif workload in FANS:
            got, want = fans[workload](n), n + n * (n - 1) // 2
        else:
            many = sustained if workload == "sustained" and sustained else diamonds
            got, want = list(many(range(n))), [2 * x + 5 for x in range(n)]
        seconds = time.perf_counter() - start
        if got != want:
            raise AssertionError(f"{workload}: got {got!r:.200}, wanted {want!r:.200}")
        return seconds

    n = args.n or {**SIZES, **(sizes or {})}[workload]
    run("small", warm)
    run(workload, 5)

    with observing(workload) if observing else nullcontext({}) as extra:
        if workload == "latency":
            times = sorted(run(workload, 1) for _ in range(n))
            seconds = sum(times)
            extra |= {f"p{p}_ms": round(1000 * times[math.ceil(n * p / 100) - 1], 1) for p in (50, 99)}
        else:
            seconds = run(workload, n)
    line = {
        "peer": peer,
        "workload": workload,
        "n": n,
        "seconds": round(seconds, 3),
        "per_second": round((n + 2 if workload in FANS else n) / seconds, 1),
        "unit": "steps" if workload in ("chain", *FANS) else "workflows",
    }
    options = {k: v for k, v in vars(args).items() if k not in line}
    print(json.dumps({**line, **extra, **options}), flush=True)
