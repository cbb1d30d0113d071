"""Writes the fixtures of the current formats: a signed bundle, and a ledger with its store.

Run it from the project's root, and only for formats that no release has yet:

    PYTHONPATH=tests python tests/evidence/make_fixtures.py
"""

import base64
import json
import shutil
import tempfile
from pathlib import Path

from chordal import Workflow
from chordal.authoring.builder import Expr, Retry
from chordal.history.sealed.format import BUNDLE_FORMAT
from chordal.language.document.signing import generate_key
from chordal.testing.simulation import Fail, Ok
from chordal_shared.ledger.keys import LEDGER_FORMAT
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.settings import Settings
from support.interleaving import Crowd
from support.servers import RedisServer

FIXTURES = Path(__file__).with_name("fixtures")
READS = {
    "hash": ("HGETALL",),
    "list": ("LRANGE", 0, -1),
    "set": ("SMEMBERS",),
    "zset": ("ZRANGE", 0, -1, "WITHSCORES"),
    "stream": ("XRANGE", "-", "+"),
}


def workflow():
    flow, array = Workflow("kept"), "array<integer>"
    start = flow.source("start", outputs={"items": array})
    flow.task(
        "add", "t.add", inputs={"x": Expr("item"), "y": 1}, outputs={"sum": "integer"}, retry=Retry(2, "none")
    )
    each = flow.for_each("each", start["items"], "add", max_iterations=9, outputs={"sum": array})
    made = flow.task("make", "t.repeat", inputs={"text": "né ", "times": 2100}, outputs={"text": "string"})
    measured = flow.task("measure", "t.measure", inputs={"text": made["text"]}, outputs={"length": "integer"})
    approve = flow.human("approve", outputs={"ok": "boolean"}, after=each)
    pay = flow.task("pay", "t.pay", inputs={"amount": 40}, outputs={"receipt": "string"}, idempotent=False)
    flow.edge(approve, pay, when=approve["ok"])
    gate = flow.wait("gate", event="go", after=pay)
    total = flow.task(
        "total", "t.total", inputs={"values": each["sum"]}, outputs={"sum": "integer"}, after=gate
    )
    flow.sink("end", inputs={"sum": total["sum"], "receipt": pay["receipt"], "length": measured["length"]})
    return flow


def answer(operation, attempt, inputs):
    if (operation, attempt) == ("each[1]/add", 1):
        return Fail("transient")
    results = {
        "add": lambda: {"sum": inputs["x"] + inputs["y"]},
        "make": lambda: {"text": inputs["text"] * inputs["times"]},
        "measure": lambda: {"length": len(inputs["text"])},
        "approve": lambda: {"ok": True},
        "pay": lambda: {"receipt": "paid-40"},
        "total": lambda: {"sum": sum(inputs["values"])},
    }
    return Ok(results[operation.rpartition("/")[2]]())


def as_text(value):
    if isinstance(value, list):
        return [as_text(part) for part in value]
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}


def dump(link):
    """Without the keys that expire."""
    for key in sorted(link.call("KEYS", "*")):
        if link.call("TTL", key) < 0:
            kind = link.call("TYPE", key)
            command, *arguments = READS[kind]
            yield {
                "key": key,
                "type": kind,
                "value": as_text(link.call(command, key, *arguments, binary=True)),
            }


def main():
    bundles, ledger = FIXTURES / f"bundle-{BUNDLE_FORMAT}", FIXTURES / f"ledger-{LEDGER_FORMAT}"
    for folder in (bundles, ledger):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    with RedisServer() as server, tempfile.TemporaryDirectory() as scratch:
        settings = Settings(url=server.url, store=str(ledger / "store"), lease=2.0)
        link = Ledger.open(settings).link
        crowd = Crowd(1, link, settings, answer)
        crowd.client.engine.store.join()
        for run_id in ("sealed", "ended", "waiting"):
            run = crowd.client.submit(workflow(), {"items": [1, 2, 3]}, run_id)
            if run_id != "waiting":
                run.signal("go")
            crowd.play(run)
        pair, key = generate_key(), Path(scratch, "fixture.key")
        key.write_bytes(pair.private)
        (bundles / "fixture.pub").write_bytes(pair.public)
        crowd.client.run("sealed").export(bundles / "bundle", sign=key)
        link.call("HDEL", crowd.client.engine.ledger.keys.fleet, "store-url")
        (ledger / "keys.jsonl").write_text("".join(json.dumps(line) + "\n" for line in dump(link)))


if __name__ == "__main__":
    main()
