"""What evidence costs: sealing and verifying a large run, Redis left for each run, and speed lost."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import workflows
from fleet import Fleet, result_of

from chordal_shared.ledger.durability import read_info
from chordal_shared.ledger.ended import backlog

# A process starts with its parent's peak memory, so each command is started from a small one.
METER = """
import json, resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps({
    "seconds": round(time.perf_counter() - started, 2),
    "processor_seconds": round(used.ru_utime + used.ru_stime, 2),
    "megabytes": used.ru_maxrss >> (20 if sys.platform == "darwin" else 10),
}))
"""
SEAL = (
    "from chordal import Client; from chordal.evidence.sealing import seal; assert seal(Client().engine, 'x')"
)


def metered(fleet, *arguments):
    command = [sys.executable, "-c", METER, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=fleet.environment))


def large(n):
    shapes = {
        "loop": (workflows.fan_as_loop(n), {"items": list(range(n))}),
        "nodes": (workflows.fan_of_nodes(n), None),
    }
    for shape, (document, inputs) in shapes.items():
        with Fleet(CHORDAL_SEAL_AFTER="86400") as fleet:
            result_of(fleet.client.submit(document, inputs, "x"))
            figures = {"shape": shape, "steps": n, "seal": metered(fleet, "-c", SEAL)}
            for command, *more in (["status"], ["verify"], ["export", fleet.dir / "bundle"]):
                figures[command] = metered(fleet, "-m", "chordal", command, "x", *more)
            (archive,) = (fleet.dir / "store" / "runs").iterdir()
            yield {**figures, "stored_megabytes": round(archive.stat().st_size / 2**20, 1)}


def summaries(n):
    with Fleet() as fleet:
        ledger, diamond = fleet.client.engine.ledger, workflows.diamond()
        lags = {}

        def used_after(count):
            for run in [fleet.client.submit(diamond, {"x": x}) for x in range(count)]:
                result_of(run)
            ended = time.perf_counter()
            while backlog(ledger).runs:
                fleet.ask_redis("BLPOP", "never", 0.1)
            lags[f"all_{count}_sealed_after"] = round(time.perf_counter() - ended, 1)
            memory = read_info(ledger.connection, "memory")
            return (
                int(memory["used_memory"]) - int(memory["mem_clients_normal"]) - int(memory["mem_aof_buffer"])
            )

        before = used_after(500)
        yield {"runs": n, "redis_bytes_per_run": round((used_after(n) - before) / n), **lags}


def overhead(repeats):
    """Each workload's figures with a store and without, taken in turn."""
    script = Path(__file__).with_name("workloads.py")
    for workload in ("chain", "fan", "small", "latency"):
        figures = {"sealing": [], "no_store": []}
        for _ in range(repeats):
            for name, flags in (("sealing", []), ("no_store", ["--no-store"])):
                printed = subprocess.check_output([sys.executable, script, workload, *flags])
                figures[name].append(json.loads(printed.splitlines()[-1])["per_second"])
        yield {"workload": workload, **{name: statistics.median(each) for name, each in figures.items()}}


if __name__ == "__main__":
    cases = {"large": (large, 100_000), "summaries": (summaries, 10_000), "overhead": (overhead, 5)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("n", nargs="?", type=int)
    args = parser.parse_args()
    case, size = cases[args.case]
    for found in case(args.n or size):
        print(json.dumps(found), flush=True)
