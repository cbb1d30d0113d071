"""Runs examples/pipeline beside Snakemake: at first, with nothing changed, and with 12 changed.

Each is one command on the same cores. Chordal's time includes starting its Redis and its workers.
"""

import argparse
import json
import os
import resource
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
EXAMPLE = HERE.parent / "examples" / "pipeline"
CORPUS = runpy.run_path(str(EXAMPLE / "corpus.py"))
CASES = {"first run": 0, "nothing changed": 0, "12 changed": 12}


def call(command, folder):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CHORDAL_")}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(
            f"{command[0]} exited with status {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}"
        )


def timed(command, folder):
    """Seconds on the clock, and of CPU in the processes that were waited for."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    call(command, folder)
    seconds, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def chordal(folder, cores):
    program = [sys.executable, "-m", "chordal"]
    taken = timed([*program, "run", "pipeline.py:pipeline", "--input=folder=texts", f"-c{cores}"], folder)
    (folder / "report.json").unlink(missing_ok=True)
    call([*program, "promote", "last", "result", "report.json"], folder)
    return taken


def snakemake(folder, cores):
    # Its default scheduler solves an integer program for each round of jobs, which is slower here.
    return timed(["snakemake", f"--cores={cores}", "--scheduler=greedy", "--quiet"], folder)


def measure(run, source, files, cores):
    """The times and the report of each case."""
    with tempfile.TemporaryDirectory(prefix="chordal-bench-") as scratch:
        folder = Path(
            shutil.copytree(source, Path(scratch, "work"), ignore=shutil.ignore_patterns(".*", "texts"))
        )
        CORPUS["write"](folder / "texts", files)
        for case, changes in CASES.items():
            CORPUS["change"](folder / "texts", changes)
            seconds, cpu = run(folder, cores)
            print(f"{run.__name__}, {case}: {seconds:.1f} s, {cpu:.1f} CPU-s", file=sys.stderr)
            yield seconds, json.loads((folder / "report.json").read_bytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=3000)
    parser.add_argument("--cores", type=int, default=os.cpu_count())
    args = parser.parse_args()
    rows = {"Chordal": list(measure(chordal, EXAMPLE, args.files, args.cores))}
    if shutil.which("snakemake"):
        rows["Snakemake"] = list(measure(snakemake, HERE / "peers" / "snakemake", args.files, args.cores))
    print(f"\n| {args.files:,} files, {args.cores} cores | {' | '.join(f'{case}, s' for case in CASES)} |")
    print("|---" * (len(CASES) + 1) + "|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{seconds:,.1f}' for seconds, _ in row)} |")
    if "Snakemake" not in rows:
        print("Left out: Snakemake, for lack of snakemake")
        return
    pairs = list(zip(*rows.values(), strict=True))
    if any(ours[1] != theirs[1] for ours, theirs in pairs):
        sys.exit("The two reports differ.")
    print(f"| Chordal's lead | {' | '.join(f'{theirs[0] / ours[0]:.1f} times' for ours, theirs in pairs)} |")


if __name__ == "__main__":
    main()
