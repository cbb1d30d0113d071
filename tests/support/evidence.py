"""Workflows to seal, and ways to read and tamper with their bundles."""

import hashlib
import json
from pathlib import Path

from chordal import Workflow
from chordal.authoring.builder import Expr, Retry
from chordal.history.sealed.summary import summary_of
from support.fleet import Fleet
from support.servers import wait_until

STEPS = Path(__file__).parents[1] / "evidence" / "steps.py"
SECRET = "Ångström 4471"
NEVER = 3600


def evidence_fleet(folder, **settings):
    """Its workers seal nothing unless `seal_after` is given."""
    return Fleet(folder, steps=[STEPS], **{"store": str(folder / "store"), "seal_after": NEVER, **settings})


def sums(addend=1):
    """Takes `items`, and gives `sum`."""
    flow = Workflow("sums")
    start = flow.source("start", outputs={"items": "array<integer>"})
    flow.task("add", "t.add", inputs={"x": Expr("item"), "y": addend}, outputs={"sum": "integer"})
    each = flow.for_each(
        "each",
        start["items"],
        "add",
        max_iterations=10**6,
        max_concurrency=10**6,
        outputs={"sum": "array<integer>"},
    )
    total = flow.task("total", "t.total", inputs={"values": each["sum"]}, outputs={"sum": "integer"})
    flow.sink("end", inputs={"sum": total["sum"]})
    return flow


def story():
    """A retry, a reconciled effect, a person's decision, a skip and a branch not taken."""
    flow = Workflow("story")
    start = flow.source("start", outputs={"secret": "string", "amount": "integer"})
    fetch = flow.task(
        "fetch",
        "t.flaky",
        inputs={"secret": start["secret"]},
        outputs={"text": "string"},
        retry=Retry(2, "none"),
    )
    approve = flow.human("approve", inputs={"text": fetch["text"]}, outputs={"ok": "boolean"})
    flow.decision("route", {Expr("approve.ok"): "pay"}, otherwise="decline", after=approve)
    pay = flow.task(
        "pay", "t.pay", inputs={"amount": start["amount"]}, outputs={"receipt": "string"}, idempotent=False
    )
    flow.task("apologise", "t.nothing", after=flow.task("decline", "t.nothing"))
    flow.task("audit", "t.nothing", when=Expr("start.amount > 1000"), after=pay)
    flow.sink("end", inputs={"receipt": pay["receipt"], "text": fetch["text"]})
    return flow


def large_values():
    """Takes `times`, and gives `text` and its `length`."""
    flow = Workflow("large")
    start = flow.source("start", outputs={"times": "integer"})
    made = flow.task(
        "make", "t.repeat", inputs={"text": "né ", "times": start["times"]}, outputs={"text": "string"}
    )
    measured = flow.task("measure", "t.measure", inputs={"text": made["text"]}, outputs={"length": "integer"})
    flow.sink("end", inputs={"text": made["text"], "length": measured["length"]})
    return flow


def finished(fleet, document, inputs=None, run_id=None, outcome="succeeded"):
    run = fleet.client.submit(document, inputs, run_id)
    status = run.wait(60)
    assert status.outcome == outcome, status.errors
    return run


def finished_story(fleet, run_id=None):
    run = fleet.client.submit(story(), {"secret": SECRET, "amount": 40}, run_id)
    wait_until(lambda: fleet.client.inbox(run.id), "the question", timeout=60)
    run.decide("approve", {"ok": True})
    assert run.wait(60).outcome == "succeeded"
    return run


def wait_until_sealed(fleet, run_id):
    wait_until(lambda: summary_of(fleet.client.engine.ledger, run_id), "the run to be sealed", timeout=90)


def keys_of(fleet, run_id):
    ledger = fleet.client.engine.ledger
    keys = ledger.keys
    names = keys.run(run_id), keys.log(run_id), keys.blobs(run_id), keys.completion(run_id)
    return [name for name in names if ledger.connection.call("EXISTS", name)]


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def rewrite_lines(path, change):
    lines = change(read_lines(path))
    path.write_text(
        "".join(json.dumps(line, ensure_ascii=False, separators=(",", ":")) + "\n" for line in lines)
    )


def fix_digests(folder, change=lambda manifest: None):
    """What someone who edits a bundle with care would do."""
    manifest = json.loads((folder / "manifest.json").read_text())
    for name in manifest["files"]:
        content = (folder / name).read_bytes()
        manifest["files"][name] = {
            "digest": "sha256:" + hashlib.sha256(content).hexdigest(),
            "bytes": len(content),
        }
    change(manifest)
    text = json.dumps(manifest).encode()
    (folder / "manifest.json").write_bytes(text)
    (folder / "manifest.sha256").write_text(f"{hashlib.sha256(text).hexdigest()}  manifest.json\n")


def readings(run):
    return {**run.status().to_json(), "evidence": None}, run.trace(), run.logs()
