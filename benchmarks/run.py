"""Runs Chordal and its peers on every workload in one sitting, then a file pipeline and the real graphs.

A peer whose library or server is not installed is left out, and named.
"""

import argparse
import importlib.util
import json
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
WORKLOADS = {
    "chain": "steps/s",
    "fan": "steps/s",
    "calls": "steps/s",
    "blocking": "steps/s",
    "payments": "steps/s",
    "small": "runs/s",
    "sustained": "runs/s",
    "latency": "ms",
}
BASIC = ("chain", "fan", "small", "latency")
OVERLAPPING = (*BASIC, "calls", "blocking")
DELAY = 5
DELAYED_SIZES = {"chain": 200, "sustained": 10_000}
MEMORY = {"workers_mb": "workers' memory", "redis_mb": "Redis's memory"}


class Entrant(NamedTuple):
    name: str
    command: str
    needs: tuple[str, ...] = ()
    """A module, then programs."""
    durable: bool = True
    workloads: tuple[str, ...] = BASIC
    can_delay: bool = False
    is_in_short: bool = False
    sizes: dict[str, int] | None = None
    """Smaller sizes, for workloads on which it is too slow for the usual ones."""

    def lacks(self):
        module, *programs = self.needs or ("chordal",)
        return [name for name in programs if not shutil.which(name)] + [module] * (
            not importlib.util.find_spec(module)
        )


def variant(name, flags, workload, **options):
    return Entrant(f"Chordal, {name}", f"workloads.py {flags}", workloads=(workload,), **options)


CHORDAL = [
    Entrant("Chordal", "workloads.py", workloads=tuple(WORKLOADS), can_delay=True, is_in_short=True),
    Entrant(
        "Chordal, with two replicas",
        "workloads.py --replicated",
        ("chordal", "valkey-server"),
        workloads=tuple(WORKLOADS),
    ),
    variant("under an unreached limit", "--limit", "payments", can_delay=True, is_in_short=True),
    variant("one `submit` for each run", "--one-by-one", "small"),
    variant("fan as separate nodes", "--fan nodes", "fan"),
    variant("every step non-idempotent", "--fan non-idempotent", "fan"),
]
PEERS = [
    Entrant("Celery canvas", "peers/celery_canvas.py"),
    Entrant(
        "Restate",
        "peers/restate_server.py",
        ("restate", "restate-server"),
        workloads=(*OVERLAPPING, "sustained"),
        can_delay=True,
        is_in_short=True,
    ),
    Entrant(
        "DBOS, in the caller's process",
        "peers/dbos_postgres.py --mode local",
        ("dbos", "initdb"),
        workloads=OVERLAPPING,
        can_delay=True,
        is_in_short=True,
        sizes={"fan": 1000, "calls": 1000, "blocking": 1000, "small": 200},
    ),
    Entrant("DBOS, a run to a worker", "peers/dbos_postgres.py --mode queued", ("dbos", "initdb")),
    Entrant("Temporal, activities", "peers/temporal_dev.py", ("temporalio", "temporal")),
    Entrant("Temporal, local activities", "peers/temporal_dev.py --local", ("temporalio", "temporal")),
    Entrant("Prefect, results not stored", "peers/prefect_server.py", ("prefect",), durable=False),
    Entrant("Dask, nothing durable", "peers/dask_distributed.py", ("distributed",), durable=False),
]


def measure(entrant, workload, delay, is_short):
    script, *flags = entrant.command.split()
    sizes = (DELAYED_SIZES if delay else {}) | ((entrant.sizes or {}) if is_short or delay else {})
    size = [str(sizes[workload])] if workload in sizes else []
    command = [
        sys.executable,
        HERE / script,
        workload,
        *size,
        *flags,
        *([f"--delay={delay}"] if delay else []),
    ]
    line = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    print(f"{entrant.name}: {json.dumps(line)}", file=sys.stderr)
    figures = {workload: line["p50_ms" if workload == "latency" else "per_second"]}
    return figures | {name: line[name] for name in MEMORY if name in line}


def medians(entrants, workloads, args, delay=0):
    """Takes turns, so that a slow spell of the machine falls on everybody."""
    samples = defaultdict(lambda: defaultdict(list))
    for repeat, workload, entrant in product(range(args.repeats), workloads, entrants):
        is_slow = delay or workload == "sustained" or workload in (entrant.sizes or ())
        is_enough = args.short and repeat and is_slow
        if workload in entrant.workloads and not is_enough:
            for name, figure in measure(entrant, workload, delay, args.short).items():
                samples[entrant.name][name].append(figure)
    rows = {entrant.name: samples[entrant.name] for entrant in entrants if entrant.name in samples}
    return {name: {w: statistics.median(taken) for w, taken in row.items()} for name, row in rows.items()}


def lead(workload, ours, theirs):
    return min(theirs) / ours if workload == "latency" else ours / max(theirs)


def report(figures, peers):
    ours = figures["Chordal"]
    columns = [workload for workload in WORKLOADS if workload in ours]

    def print_row(name, cells):
        print("| " + " | ".join([name, *(cells.get(workload, "") for workload in columns)]) + " |")

    print_row("", {workload: f"{workload}, {unit}" for workload, unit in WORKLOADS.items()})
    print("|---" * (len(columns) + 1) + "|")
    for name, row in figures.items():
        print_row(name, {w: f"{figure:,.{int(w == 'latency')}f}" for w, figure in row.items()})
    rivals = [figures.get(peer.name, {}) for peer in peers if peer.durable]
    theirs = {w: found for w in columns if (found := [row[w] for row in rivals if w in row])}
    leads = {w: f"{lead(w, ours[w], found):.1f} times" for w, found in theirs.items()}
    print_row("Chordal's lead over the best durable peer", leads)
    for name in sorted(MEMORY.keys() & ours.keys()):
        print(f"Chordal, {MEMORY[name]} at most: {ours[name]:,.0f} MB")
    sys.stdout.flush()


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--short",
        action="store_true",
        help="only Chordal, Restate and DBOS; the slow cases once; with the server away, only payments",
    )
    parser.add_argument(
        "--peers", default="", metavar="WORDS", help="only those named with one of these, by commas"
    )
    parser.add_argument("--workloads", default=",".join(WORKLOADS), metavar="NAMES", help="by commas")
    parser.add_argument(
        "--graphs", type=Path, default=HERE.parents[1] / "shared" / "workflows", metavar="FOLDER"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the medians here")
    args = parser.parse_args()
    args.workloads = args.workloads.split(",")
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)!r}; there are: {', '.join(WORKLOADS)}")
    return args


def main():
    args = arguments()
    words = args.peers.lower().split(",")
    asked = [peer for peer in PEERS if any(word in peer.name.lower() for word in words)]
    asked = [peer for peer in asked if peer.is_in_short or not args.short]
    peers = [peer for peer in asked if not peer.lacks()]
    ours = [entrant for entrant in CHORDAL if not entrant.lacks()]
    entrants = [entrant for entrant in (*ours, *peers) if entrant.is_in_short or not args.short]
    report(figures := medians(entrants, args.workloads, args), peers)
    if args.json:
        args.json.write_text(json.dumps(figures, indent=2) + "\n")
    if delayed := [workload for workload in args.workloads if workload == "payments" or not args.short]:
        figures = medians([entrant for entrant in entrants if entrant.can_delay], delayed, args, DELAY)
        print(f"\nWith the server {DELAY} ms away:")
        report(figures, peers)
    for peer in (*CHORDAL, *asked):
        if peer.lacks():
            print(f"Left out: {peer.name}, for lack of {' and '.join(peer.lacks())}", flush=True)
    if args.short:
        return
    subprocess.run([sys.executable, HERE / "pipeline.py"], check=True)
    if graphs := sorted(args.graphs.glob("*.hxml")):
        subprocess.run([sys.executable, HERE / "real_graphs.py", *graphs], check=True)
    else:
        print(f"Left out: the real graphs, as there are none in {args.graphs}")


if __name__ == "__main__":
    main()
