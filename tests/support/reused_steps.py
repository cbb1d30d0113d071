"""Steps that write each call into a journal. The bank books every request, even a repeated one."""

import hashlib
import json
import os
import secrets
import time
from pathlib import Path

from chordal import Absent, Committed, StepError, step


def journal(book, kind, **details):
    with Path(book, "journal").open("a") as file:
        file.write(json.dumps({"kind": kind, **details}) + "\n")


def refuse_if_closed(book, name):
    if Path(book, f"closed-{name}").exists():
        raise StepError(f"{name} is closed", error_class="unavailable")


def book_payment(ctx, kind, book, to, amount):
    journal(book, "request", to=to, key=ctx.idempotency_key, fence=ctx.fence)
    refuse_if_closed(book, to)
    if Path(book, f"lost-{to}").exists():
        raise ConnectionError("the request was lost")
    journal(book, kind, to=to, amount=amount, key=ctx.idempotency_key)
    if Path(book, f"silent-{to}").exists():
        raise ConnectionError("the reply was lost")
    return {"receipt": f"{to}-{secrets.token_hex(4)}"}


@step("pay", idempotent=False)
def pay(ctx, book, to, amount=1, index=None):
    return book_payment(ctx, "payment", book, to, amount)


@step("pay.probed", idempotent=False)
def pay_probed(ctx, book, to, amount=1):
    return book_payment(ctx, "payment", book, to, amount)


@pay_probed.probe(settle=0, patience=0.1)
def find_payment(ctx, book, to):
    refuse_if_closed(book, "enquiries")
    entries = map(json.loads, Path(book, "journal").read_text().splitlines())
    found = any(entry["kind"] == "payment" and entry["key"] == ctx.idempotency_key for entry in entries)
    return Committed({"receipt": f"{to}-found"}) if found else Absent()


@step("cheque", idempotent=False)
def cheque(ctx, book, to):
    journal(book, "cheque", to=to)


@step("refund")
def refund(ctx, book, to):
    refuse_if_closed(book, "refunds")
    journal(book, "refund", to=to, key=ctx.idempotency_key)
    if Path(book, "silent-refunds").exists():
        raise ConnectionError("the reply was lost")


@step("pay.all")
def pay_all(ctx, book, payees):
    journal(book, "call", name="pay.all")
    return {"receipts": [ctx.call(pay, to, {"book": book, "to": to})["receipt"] for to in payees]}


@step("put")
def put(book):
    journal(book, "put")


@step("put.through")
def put_through(ctx, book):
    ctx.call(put, "put", {"book": book})
    return {"value": 1}


@step("echo")
def echo(book, name, value=None):
    refuse_if_closed(book, name)
    journal(book, "call", name=name)
    return {"value": value}


@step("draw")
def draw(book, name, size=4):
    journal(book, "call", name=name)
    return {"value": secrets.token_hex(size)}


@step("read")
def read(book, name):
    journal(book, "call", name=name)
    return {"value": Path(book, name).read_text()}


# These are cached, so their journal's folder must not be among the paths that they are given.
def called(ctx):
    journal(ctx.config["book"].removeprefix("at "), "call", name=ctx.node)


@step("cached.echo")
def cached_echo(ctx, value=None):
    called(ctx)
    return {"value": value}


@step("cached.position")
def cached_position(ctx):
    called(ctx)
    return {"value": ctx.iteration}


@step("cached.copy")
def cached_copy(ctx, source, target):
    called(ctx)
    Path(target).write_text(Path(source).read_text())
    return {"value": target}


@step("cached.overtaken")
def cached_overtaken(ctx, source):
    called(ctx)
    text = Path(source).read_text()
    Path(source).write_text("edited meanwhile")
    return {"value": text}


@step("cached.guarded", idempotent=False)
def cached_guarded(ctx):
    called(ctx)


@step("cached.caller")
def cached_caller(ctx):
    ctx.call(pay, "ann", {"book": ctx.config["book"].removeprefix("at "), "to": "ann"})


@step("cached.zone")
def cached_zone(ctx):
    called(ctx)
    return {"value": os.environ.get("REUSE_ZONE")}


def deduplicate(ctx, book, to, amount):
    """A bank that answers a repeated key as it did the first time. A `script-` file lists its next faults."""
    script = Path(book, f"script-{to}")
    fault, *later = (script.read_text().split() if script.exists() else None) or ["none"]
    script.write_text(" ".join(later))
    journal(book, "request", to=to, key=ctx.idempotency_key)
    if fault == "decline":
        raise StepError("declined", error_class="unavailable")
    entries = map(json.loads, Path(book, "journal").read_text().splitlines())
    paid = [e["amount"] for e in entries if e["kind"] == "payment" and e["key"] == ctx.idempotency_key]
    if not paid:
        journal(book, "payment", to=to, amount=amount, key=ctx.idempotency_key)
    if fault == "silent":
        raise ConnectionError("the reply was lost")
    return {"receipt": f"{to} got {paid[0] if paid else amount}"}


@step("pay.keyed")
def pay_keyed(ctx, book, to, amount=1):
    return deduplicate(ctx, book, to, amount)


@step("pay.keyed.through")
def pay_keyed_through(ctx, book, to, amount=1):
    return ctx.call(pay_keyed, "pay", {"book": book, "to": to, "amount": amount})


@step("pay.windowed", dedup_window=3600)
def pay_windowed(ctx, book, to, amount=1):
    return deduplicate(ctx, book, to, amount)


@step("flaky")
def flaky(book, name):
    """Fails once for each line of its script."""
    script = Path(book, f"script-{name}")
    if faults := script.exists() and script.read_text().split():
        script.write_text(" ".join(faults[1:]))
        raise StepError("not now", error_class="unavailable")


@step("cached.node")
def cached_node(ctx):
    return {"value": ctx.node}


def derive(book, folder, name, target, texts):
    """Fails after spoiling its file, as a step that crashes halfway would."""
    journal(book, "call", name=name)
    Path(folder, target).write_text("half written")
    refuse_if_closed(book, name)
    Path(folder, target).write_text(hashlib.sha256(repr((name, texts)).encode()).hexdigest()[:12])
    return {"value": "done"}


@step("files.derive")
def derive_unseen(book, folder, name, reads, target, knob=None, signal=None, outside=None):
    """None of its values shows what the files hold, or even that they are files."""
    texts = [Path(folder, read).read_text() for read in reads]
    return derive(book, folder, name, target, [*texts, knob, outside and Path(outside).read_text()])


@step("files.derive.named")
def derive_named(book, name, source, target, knob=None):
    derive(book.removeprefix("at "), "", name, target, [Path(source).read_text(), knob])
    return {"value": target}


@step("files.item")
def derive_item(book, folder, name, reads, target, item):
    texts = [Path(folder, read).read_text() for read in reads]
    derive(book, folder, f"{name}-{item}", f"{target}-{item}", texts)
    return {"value": f"{target}-{item}"}


@step("files.round")
def derive_round(book, folder, name, reads, target, index, knob):
    """Each round reads what the one before wrote, and only the first has a use for the knob."""
    text = Path(folder, f"{target}-{index - 1}" if index else reads[0]).read_text()
    derive(book, folder, name, f"{target}-{index}", [text, knob])
    return {"value": index}


@step("files.read")
def read_file(folder, name):
    return {"value": Path(folder, name).read_text()}


@step("agent")
def agent(ctx, book, ticket="a ticket"):
    """Its model names the refund, and never gives the same answer twice."""
    tool = ctx.call(draw, "ask", {"book": book, "name": ticket})["value"]
    ctx.call(pay, f"tool-{tool}", {"book": book, "to": "ann", "amount": int(tool, 16)})
    reply = ctx.call(draw, "ask", {"book": book, "name": "reply"})["value"]
    refuse_if_closed(book, "agent")
    return {"value": reply}


@step("pay.then.fail")
def pay_then_fail(ctx, book, to):
    paid = ctx.call(pay, "pay", {"book": book, "to": to})
    refuse_if_closed(book, f"after-{to}")
    return paid


@step("pay.slowly", idempotent=False)
def pay_slowly(ctx, book, to, until):
    """Returns once the journal has the word `until` in it."""
    book_payment(ctx, "payment", book, to, 1)
    deadline = time.monotonic() + 30
    while f'"{until}"' not in Path(book, "journal").read_text() and time.monotonic() < deadline:
        time.sleep(0.01)
