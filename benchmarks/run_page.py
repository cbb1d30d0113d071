"""How soon Flower answers a run's page about a long loop with keys and logs: live, and then sealed."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import psutil

from chordal.evidence.sealing import seal

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import watched
from support.fleet import Fleet
from support.flower import flower

STEP = {"operation": "each[=seller 4321]/check"}
QUESTIONS = [
    ("overview", {}),
    ("members", {"of": "each", "limit": 25}),
    ("members", {"of": "each", "limit": 25, "search": "seller 4321"}),
    ("members", {"of": "each", "limit": 25, "search": "overdrawn"}),
    ("members", {"of": "each", "limit": 25, "state": "FAILED"}),
    ("members", {"of": "each", "limit": 25, "sort": "-key"}),
    ("members", {"of": "each", "limit": 25, "sort": "state", "search": "1"}),
    ("operation", STEP),
    ("details", STEP),
    ("latest-logs", {}),
    ("latest-logs", {"search": "seller 4321"}),
    ("files", {}),
    ("items.csv", {"loop": "each"}),
    ("forecast", None),
]


def time_questions(fleet, label):
    with flower(fleet=fleet) as site:
        server = psutil.Process(site.process.pid)
        for path, query in QUESTIONS:
            started, used = time.perf_counter(), sum(server.cpu_times()[:2])
            url = f"/api/v1/runs/loop/{path}"
            site.post(url) if query is None else site.http.get(url, params=query).raise_for_status()
            took, cpu = time.perf_counter() - started, sum(server.cpu_times()[:2]) - used
            print(f"{label}: {took:.2f} s, {cpu:.2f} s of CPU: {path} {query or ''}")


def main(size):
    rows = [{"name": f"seller {n}", "amount": n if n % 1000 else -1} for n in range(size)]
    with (
        tempfile.TemporaryDirectory() as folder,
        Fleet(folder, [watched.STEPS], store=f"{folder}/store", lease=60, seal_after=3600) as fleet,
    ):
        worker = fleet.start_worker(2)
        fleet.client.submit(
            watched.checking(size, "never", max_concurrency=1000), {"rows": rows}, "loop"
        ).wait()
        worker.terminate()
        time_questions(fleet, "in Redis")
        seal(fleet.client.engine, "loop")
        time_questions(fleet, "sealed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=50_000)
    main(parser.parse_args().items)
