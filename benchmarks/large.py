"""The largest loops, documents and lists of runs; Redis's cost for a step; a cold local run."""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import workflows
from fleet import STEPS, Fleet, result_of
from peers import common

from chordal import Workflow
from chordal_shared.ledger.durability import read_info


def redis_use(fleet):
    """Bytes of memory, and seconds of processor time."""
    info = read_info(fleet.client.engine.ledger.connection, "memory", "cpu")
    return int(info["used_memory"]), float(info["used_cpu_sys"]) + float(info["used_cpu_user"])


def watch_memory(fleet, peak, stop):
    while not stop.wait(0.2):
        for worker in map(psutil.Process, (worker.pid for worker in fleet.workers)):
            with suppress(psutil.Error):
                peak.append(sum(p.memory_full_info().pss for p in [worker, *worker.children()]))


def loop(n):
    with Fleet() as fleet:
        fleet.result(workflows.fan_as_loop(100), {"items": list(range(100))})
        fleet.ask_redis("CONFIG", "SET", "slowlog-log-slower-than", 5000, "slowlog-max-len", 10_000)
        peak, stop = [0], threading.Event()
        threading.Thread(target=watch_memory, args=(fleet, peak, stop), daemon=True).start()
        memory, processor = redis_use(fleet)
        started = time.perf_counter()
        result = fleet.result(workflows.fan_as_loop(n), {"items": list(range(n))})
        seconds = time.perf_counter() - started
        memory_after, processor_after = redis_use(fleet)
        stop.set()
        assert result == n + n * (n - 1) // 2
        return {
            "items": n,
            "steps_per_second": round(n / seconds),
            "redis_bytes_per_step": round((memory_after - memory) / n),
            "redis_microseconds_per_step": round((processor_after - processor) / n * 1e6, 1),
            "worker_megabytes": max(peak) >> 20,
            "slowest_command_ms": max(
                (entry[2] for entry in fleet.ask_redis("SLOWLOG", "GET", -1)), default=0
            )
            / 1000,
        }


def nodes(n):
    figures = {"nodes": n}
    for shape in (workflows.chain, workflows.fan_of_nodes):
        document = shape(n)
        with Fleet() as fleet:
            started = time.perf_counter()
            run = fleet.client.submit(document)
            common.wait_until(lambda run=run: run.summary().progress.done, "the first step")
            figures[f"{shape.__name__}_started_after"] = round(time.perf_counter() - started, 1)
            assert result_of(run) == (n if shape is workflows.chain else n + n * (n - 1) // 2)
            figures[f"{shape.__name__}_ended_after"] = round(time.perf_counter() - started, 1)
    return figures


def seconds_of(*arguments, **options):
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "chordal", *arguments], stdout=subprocess.DEVNULL, check=True, **options
    )
    return round(time.perf_counter() - started, 2)


def validate(n):
    with tempfile.NamedTemporaryFile() as file:
        file.write(workflows.fan_of_nodes(n))
        file.flush()
        seconds = seconds_of("validate", file.name)
    return {
        "nodes": n,
        "seconds": seconds,
        "megabytes": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10,
    }


def listing(n):
    with Fleet() as fleet:
        diamond = workflows.diamond()
        runs = [fleet.client.submit(diamond, {"x": x}) for x in range(n)]
        result_of(runs[-1])
        common.wait_until(
            lambda: fleet.ask_redis("HLEN", fleet.client.engine.ledger.keys.sealed) == n, "sealing"
        )
        commands = (["runs"], ["runs", "--outcome", "failed"], ["status", runs[0].id])
        return {" ".join(words[:2])[:14]: seconds_of(*words, env=fleet.environment) for words in commands}


def redis(n):
    """Microseconds of Redis's processor time for a step, by how the step travels."""
    items = {"items": list(range(n))}
    naps = Workflow("naps")
    naps.repeat("each", n // 10, naps.task("nap", "bench.nap"), max_concurrency=n)
    ways = {
        "in_a_slice": (n, workflows.fan_as_loop(n), items),
        "in_a_chain": (n, workflows.chain(n), None),
        "non_idempotent": (n, workflows.fan_as_loop(n, idempotent=False), items),
        "in_its_own_task": (n // 10, naps, None),
    }
    figures = {}
    for way, (steps, document, inputs) in ways.items():
        with Fleet(slots=16 if document is naps else 1, store=False) as fleet:
            before = redis_use(fleet)[1]
            fleet.result(document, inputs)
            figures[way] = round((redis_use(fleet)[1] - before) / steps * 1e6)
    return figures


def cold(repeats):
    times = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "three.hxml").write_bytes(workflows.chain(3))
            command = [sys.executable, "-m", "chordal", "run", "three.hxml", "--steps", STEPS, "--json"]
            clean = {name: value for name, value in os.environ.items() if not name.startswith("CHORDAL_")}
            started = time.perf_counter()
            done = subprocess.run(command, cwd=folder, env=clean, capture_output=True, check=True)
            times.append(time.perf_counter() - started)
            assert json.loads(done.stdout)["outputs"] == {"result": 3}
    return {"cold_run_seconds": round(statistics.median(times), 2)}


if __name__ == "__main__":
    cases = {
        "loop": (loop, 1_000_000),
        "nodes": (nodes, 100_000),
        "redis": (redis, 20_000),
        "cold": (cold, 5),
        "validate": (validate, 100_000),
        "listing": (listing, 10_000),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("n", nargs="?", type=int)
    args = parser.parse_args()
    case, size = cases[args.case]
    print(json.dumps(case(args.n or size)))
