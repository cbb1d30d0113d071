"""Workflows made of `operating_steps`, and what their records show."""

import subprocess
import sys
from pathlib import Path

from chordal import Workflow
from support.fleet import Fleet
from support.servers import wait_until

STEPS = Path(__file__).with_name("operating_steps.py")


class OperatedFleet(Fleet):
    def __init__(self, folder, **settings):
        super().__init__(folder, steps=[STEPS], **settings)

    def chordal(self, *arguments, **environment):
        command = [sys.executable, "-m", "chordal", *map(str, arguments)]
        environment = self.environment(**environment)
        return subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)

    def records(self, what, run=None):
        found = [entry for entry in self.written("records.jsonl") if entry["what"] == what]
        return sorted((e for e in found if run is None or e["run"] == run.id), key=lambda e: e["at"])

    def wait_for_starts(self, run, count=1):
        wait_until(lambda: len(self.records("start", run)) >= count, f"{count} steps to start", timeout=120)

    def open_gate(self, run):
        (self.folder / f"open-{run.id}").touch()

    def load(self, queue="default"):
        return self.client.engine.ledger.connection.call("SCARD", f"chordal:default:load:{queue}")

    def wait_until_no_limit_is_remembered(self):
        ledger = self.client.engine.ledger

        def remembered():
            fields = [
                field for field in ledger.connection.call("HKEYS", ledger.keys.shared) if "!limit" in field
            ]
            return fields + [
                t for t in ledger.connection.call("ZRANGE", ledger.keys.timers, 0, -1) if "!limit" in t
            ]

        wait_until(lambda: not remembered(), "the limits to leave Redis", timeout=30)


def single(impl="ops.work", **options):
    flow = Workflow("single")
    flow.task("only", impl, **options)
    return flow


def loop(count, impl="ops.work", seconds=0, **options):
    flow = Workflow("many")
    body = flow.task("body", impl, config={"seconds": str(seconds)}, **options)
    flow.repeat("each", count, body, max_concurrency=count)
    return flow


def succeeded(*runs):
    for run in runs:
        status = run.wait(timeout=120)
        assert status.outcome == "succeeded", status


def most_at_once(starts, ends):
    level = most = 0
    for _, change in sorted([(e["at"], 1) for e in starts] + [(e["at"], -1) for e in ends]):
        level += change
        most = max(most, level)
    return most


def most_within(starts, seconds):
    times = [entry["at"] for entry in starts]
    return max(sum(first <= other < first + seconds for other in times) for first in times)
