"""Workflows and a journal for the tests of resume, fork, replay and the cache."""

import json
from pathlib import Path

from chordal import Workflow
from chordal.authoring.builder import Expr

STEPS = Path(__file__).with_name("reused_steps.py")


class Book:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self.path = str(self.folder)

    def entries(self, kind):
        journal = self.folder / "journal"
        lines = journal.read_text().splitlines() if journal.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["kind"] == kind]

    def paid(self):
        return sorted(entry["to"] for entry in self.entries("payment"))

    def calls(self):
        return [entry["name"] for entry in self.entries("call")]

    def set(self, *switches):
        for old in (
            *self.folder.glob("closed-*"),
            *self.folder.glob("silent-*"),
            *self.folder.glob("lost-*"),
        ):
            old.unlink()
        for switch in switches:
            (self.folder / switch).touch()

    def echo(self, flow, name, value=None, **options):
        inputs = {"book": self.path, "name": name, **({} if value is None else {"value": value})}
        return flow.task(name, "echo", inputs=inputs, outputs=["value"], **options)

    def pay(self, flow, name, to, impl="pay", amount=1, **options):
        inputs = {"book": self.path, "to": to, "amount": amount}
        return flow.task(name, impl, inputs=inputs, outputs=["receipt"], idempotent=False, **options)

    def payouts(self, body="pay", loop="each", indexed=False, **options):
        """Takes `payees`, each with `to` and `amount`."""
        flow = Workflow("payouts")
        start = flow.source("start", outputs={"payees": "array"})
        inputs = {"book": self.path, "to": Expr("item.to"), "amount": Expr("item.amount")}
        inputs.update({"index": Expr("index")} if indexed else {})
        pay = flow.task(body, "pay", inputs=inputs, outputs=["receipt"], idempotent=False)
        each = flow.for_each(
            loop, start["payees"], pay, max_iterations=10_000, outputs=["receipt"], **options
        )
        report = self.echo(flow, "report", each["receipt"])
        flow.sink("end", inputs={"receipts": report["value"]})
        return flow


def payees(*names, **amounts):
    return {"payees": [{"to": name, "amount": amounts.get(name, 1)} for name in names]}


def ended(run, outcome):
    status = run.wait(60)
    assert status.outcome == outcome, status
    return status


def reused(run):
    """Each operation that is marked as reused, with the kind and the source."""
    marks = (event for event in run.trace() if event.get("event") == "reused")
    return {mark["operation"]: (mark["kind"], mark["source"]) for mark in marks}


def operations(entries):
    return [each.operation for each in entries]
