"""Each feature and command at a usual size and at ten times that. Growth near 10 or below is linear."""

import argparse
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import workflows
from fleet import Fleet
from peers import common

from chordal import Expr, Retry, Workflow

INDEX = {"index": Expr("index")}


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def ends(fleet, flow, outcome="succeeded"):
    def go():
        status = fleet.client.submit(document).wait(600)
        assert status.outcome == outcome, status.errors[:1]

    document = flow.to_bytes()
    return timed(go)


def times(n, make_body):
    flow = Workflow("wide")
    flow.repeat("each", n, make_body(flow), max_concurrency=n)
    return flow


def decisions(fleet, n):
    flow, last = Workflow("wide"), []
    for i in range(n):
        yes, no = flow.task(f"yes{i}", "bench.nothing"), flow.task(f"no{i}", "bench.nothing")
        flow.decision(f"d{i}", {f"{i} % 2 == 0": yes}, otherwise=no, after=last)
        last = flow.barrier(f"meet{i}", after=[yes, no])
    return ends(fleet, flow)


def nested_loops(fleet, n):
    return ends(fleet, times(n // 10, lambda f: f.repeat("inner", 10, f.task("body", "bench.nothing"))))


def subworkflows(fleet, n):
    child = Workflow("child")
    child.task("first", "bench.nothing") >> child.task("second", "bench.nothing")
    (fleet.dir / "child.hxml").write_bytes(child.to_bytes())
    return ends(fleet, times(n, lambda f: f.subworkflow("call", str(fleet.dir / "child.hxml"))))


def retries(fleet, n):
    return ends(fleet, times(n, lambda f: f.task("body", "bench.flaky", retry=Retry(2, "fixed", 0.01))))


def compensations(fleet, n):
    flow = times(
        n, lambda f: f.task("body", "bench.nothing").undone_by(f.task("undo", "bench.nothing")) and "body"
    )
    flow.task("last", "bench.refuse", after="each")
    return ends(fleet, flow, "compensated")


def cancellations(fleet, n):
    run = fleet.client.submit(times(n, lambda f: f.wait("body", 3600)))
    common.wait_until(lambda: run.summary().progress.waiting == n, "the waits")
    return timed(lambda: (run.cancel(), run.wait(600)))


def waits(fleet, n):
    return ends(fleet, times(n, lambda f: f.wait("body", 0.01)))


def cache_hits(fleet, n):
    flow = times(n, lambda f: f.task("body", "bench.nothing", inputs=INDEX, cache=True))
    ends(fleet, flow)
    return ends(fleet, flow)


def megabytes(fleet, n):
    flow = Workflow("wide")
    made = flow.task("make", "bench.text", inputs={"size": n * 10**6}, outputs=["text"])
    flow.task("take", "bench.nothing", inputs={"text": made["text"]})
    return ends(fleet, flow)


def files(fleet, n):
    def body(flow):
        folder = flow.resource("out", "datastore", uri=(fleet.dir / f"files-{n}").as_uri())
        inputs = {**INDEX, "content": "x"}
        return flow.task(
            "body", "chordal.file", inputs=inputs, config={"path": "{index}"}, resources={"out": folder}
        )

    (fleet.dir / f"files-{n}").mkdir()
    return ends(fleet, times(n, body))


class Accepting(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


def http_posts(fleet, n):
    def body(flow):
        remote = flow.resource("remote", "service", uri=f"http://{common.HOST}:{server.server_port}")
        return flow.task(
            "body", "chordal.http", inputs=INDEX, config={"method": "POST"}, resources={"remote": remote}
        )

    with ThreadingHTTPServer((common.HOST, 0), Accepting) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            return ends(fleet, times(n, body))
        finally:
            server.shutdown()


def uneven_steps(fleet, n):
    """One step in 500 takes a second, so two slots need n / 1000 seconds at the least."""
    return ends(fleet, times(n, lambda f: f.task("body", "bench.uneven", inputs={**INDEX, "every": 500})))


def command(words, fleet, n):
    document, run_id = fleet.dir / f"chain-{n}.hxml", f"chain-{n}"
    document.write_bytes(workflows.chain(n))
    fleet.client.submit(document, run_id=run_id).wait(600)
    fleet.client.run(run_id).verify()
    arguments = words.format(file=document, run=run_id, folder=fleet.dir / f"export-{n}").split()
    call = [sys.executable, "-m", "chordal", *arguments]
    return timed(lambda: subprocess.run(call, env=fleet.environment, stdout=subprocess.DEVNULL, check=True))


FEATURES = {
    decisions: 200,
    nested_loops: 1000,
    subworkflows: 300,
    retries: 500,
    compensations: 300,
    cancellations: 1000,
    waits: 1000,
    cache_hits: 500,
    megabytes: 10,
    files: 200,
    http_posts: 200,
    uneven_steps: 1000,
}
COMMANDS = ["validate {file}", "plan {file}", "simulate {file}", "status {run}", "trace {run}", "logs {run}"]
COMMANDS += ["verify {run}", "export {run} {folder}", "diff {run} {run}", "explain {run} n1"]
CASES = {
    **{feature.__name__.replace("_", " "): (feature, size) for feature, size in FEATURES.items()},
    **{f"chordal {words.split()[0]}": (partial(command, words), 1000) for words in COMMANDS},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases with one of these in their names")
    wanted = parser.parse_args().words or [""]
    print("| Case | Size | Seconds | At ten times | Growth |\n|---|---|---|---|---|")
    with Fleet(CHORDAL_ALLOW="chordal.file,chordal.http") as fleet:
        ends(fleet, times(20, lambda f: f.task("body", "bench.nothing")))
        for name, (case, size) in CASES.items():
            if any(word in name for word in wanted):
                usual, large = case(fleet, size), case(fleet, 10 * size)
                print(f"| {name} | {size:,} | {usual:.2f} | {large:.2f} | {large / usual:.1f} |", flush=True)


if __name__ == "__main__":
    main()
