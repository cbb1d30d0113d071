"""Run on the release: `working` while its worker lives, and `stopped` once that has been killed."""

import json
import sys
import time
from pathlib import Path

from program import scheduled, submissions

from chordal import Client, ScheduledTime

SEALED = ("succeeded", "large", "cached", "cache-hit", "failed", "compensated", "cancelled", "resumed")
WITH_NO_WORKER = ("timer", "queued")


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


def wait_for_first_payment(run):
    wait_until(lambda: run.status().nodes["first"] == "SUCCEEDED")


def working(client, submit):
    submit("cached").wait()
    runs = {run_id: submit(run_id) for run_id in submissions() if run_id not in (*WITH_NO_WORKER, "loop")}
    client.add_schedule("often", scheduled(), "* * * * * *", inputs={"time": ScheduledTime()})
    for run_id in ("cancelled", "signal", "person", "paused", "unsealed"):
        wait_for_first_payment(runs[run_id])
    runs["cancelled"].cancel("not wanted")
    runs["paused"].pause("the books are being checked")
    runs["paused"].signal("go")
    for run_id in (*SEALED, "held"):
        runs[run_id].wait()
    sealed = [runs["resumed"].resume(run_id="resumed+1"), *map(runs.get, SEALED)]
    sealed[0].wait()
    submit("loop")  # Only now, as it takes all of the limit that it shares with that run.
    wait_until(lambda: all(run.status().evidence == "finalized" for run in sealed))
    wait_until(lambda: client.runs(workflow="scheduled"))
    wait_until(lambda: client.run(client.runs(workflow="scheduled")[0].run).status().nodes["go"] == "RUNNING")
    runs["large"].export("bundle", sign="release.key")


def stopped(client, submit):
    for run_id in WITH_NO_WORKER:
        submit(run_id)
    client.run("unsealed").cancel()
    runs = [client.run(listed.run) for listed in client.runs()]
    seen = {run.id: {"status": run.status().to_json(), "trace": run.trace()} for run in runs}
    Path("seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    with Client() as client:
        phase, all_of_them = {"working": working, "stopped": stopped}[sys.argv[1]], submissions()
        phase(client, lambda run_id: client.submit(*all_of_them[run_id], run_id=run_id))
