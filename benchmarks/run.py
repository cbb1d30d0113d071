"""Runs Chordal and its peers on the four workloads in one sitting, then the real graphs.

A peer whose library or server is not installed is left out, and named.
"""

import argparse
import importlib.util
import json
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
WORKLOADS = {"chain": "steps/s", "fan": "steps/s", "small": "runs/s", "latency": "ms"}


class Entrant(NamedTuple):
    name: str
    command: str
    needs: tuple[str, ...] = ()
    """A module, then programs."""
    durable: bool = True
    workloads: tuple[str, ...] = tuple(WORKLOADS)

    def lacks(self):
        module, *programs = self.needs or ("chordal",)
        return [name for name in programs if not shutil.which(name)] + [module] * (
            not importlib.util.find_spec(module)
        )


CHORDAL = [
    Entrant("Chordal", "four_workloads.py"),
    Entrant("Chordal, fan as separate nodes", "four_workloads.py --fan nodes", workloads=("fan",)),
    Entrant(
        "Chordal, every step non-idempotent", "four_workloads.py --fan non-idempotent", workloads=("fan",)
    ),
]
PEERS = [
    Entrant("Celery canvas", "peers/celery_canvas.py"),
    Entrant("Restate", "peers/restate_server.py", ("restate", "restate-server")),
    Entrant("DBOS, in the caller's process", "peers/dbos_postgres.py --mode local", ("dbos", "initdb")),
    Entrant("DBOS, a run to a worker", "peers/dbos_postgres.py --mode queued", ("dbos", "initdb")),
    Entrant("Temporal, activities", "peers/temporal_dev.py", ("temporalio", "temporal")),
    Entrant("Temporal, local activities", "peers/temporal_dev.py --local", ("temporalio", "temporal")),
    Entrant("Prefect, results not stored", "peers/prefect_server.py", ("prefect",), durable=False),
    Entrant("Dask, nothing durable", "peers/dask_distributed.py", ("distributed",), durable=False),
]


def measure(entrant, workload):
    script, *flags = entrant.command.split()
    done = subprocess.run(
        [sys.executable, HERE / script, workload, *flags], stdout=subprocess.PIPE, check=True
    )
    line = json.loads(done.stdout.splitlines()[-1])
    return line["p50_ms" if workload == "latency" else "per_second"]


def medians(entrants, repeats):
    """Takes turns, so that a slow spell of the machine falls on everybody."""
    samples = {entrant.name: {workload: [] for workload in entrant.workloads} for entrant in entrants}
    for workload in [*WORKLOADS] * repeats:
        for entrant in entrants:
            if workload in entrant.workloads:
                samples[entrant.name][workload].append(figure := measure(entrant, workload))
                print(f"{entrant.name}: {workload} {figure:,} {WORKLOADS[workload]}", file=sys.stderr)
    return {name: {w: statistics.median(taken) for w, taken in row.items()} for name, row in samples.items()}


def lead(workload, ours, theirs):
    return min(theirs) / ours if workload == "latency" else ours / max(theirs)


def print_row(name, cells):
    print("| " + " | ".join([name, *(cells.get(workload, "") for workload in WORKLOADS)]) + " |")


def report(figures, peers):
    print_row("", {workload: f"{workload}, {unit}" for workload, unit in WORKLOADS.items()})
    print("|---" * (len(WORKLOADS) + 1) + "|")
    for name, row in figures.items():
        print_row(name, {w: f"{figure:,.{int(w == 'latency')}f}" for w, figure in row.items()})
    rivals = {"the best durable peer": [p for p in peers if p.durable], **{p.name: [p] for p in peers[:1]}}
    for title, group in rivals.items():
        leads = {
            w: lead(w, ours, [figures[p.name][w] for p in group])
            for w, ours in figures["Chordal"].items()
            if group
        }
        print_row(f"Chordal's lead over {title}", {w: f"{ratio:.1f} times" for w, ratio in leads.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--peers", default="", metavar="WORDS", help="only those named with one of these, by commas"
    )
    parser.add_argument(
        "--graphs", type=Path, default=HERE.parents[1] / "shared" / "workflows", metavar="FOLDER"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the medians here")
    args = parser.parse_args()
    asked = [
        peer for peer in PEERS if any(word in peer.name.lower() for word in args.peers.lower().split(","))
    ]
    peers = [peer for peer in asked if not peer.lacks()]
    figures = medians([*CHORDAL, *peers], args.repeats)
    report(figures, peers)
    for peer in asked:
        if peer not in peers:
            print(f"Left out: {peer.name}, for lack of {' and '.join(peer.lacks())}")
    if args.json:
        args.json.write_text(json.dumps(figures, indent=2) + "\n")
    sys.stdout.flush()
    if graphs := sorted(args.graphs.glob("*.hxml")):
        subprocess.run([sys.executable, HERE / "real_graphs.py", *graphs], check=True)
    else:
        print(f"Left out: the real graphs, as there are none in {args.graphs}")


if __name__ == "__main__":
    main()
