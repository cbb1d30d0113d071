"""Steps that end in each of the ways that an operator has to be shown."""

import logging
import time
from pathlib import Path

from chordal import Committed, Context, File, Folder, StepError, step

LARGE = 3_000_000


@step("watched.echo")
def echo(ctx: Context, text: str = "") -> dict[str, str]:
    ctx.log.info("echoing %s", text)
    return {"text": text}


@step("watched.refuse")
def refuse(text: str) -> None:
    print("about to refuse", text)
    raise StepError(text, error_class="invalid_input")


@step("watched.flaky")
def flaky(ctx: Context) -> None:
    logging.getLogger("some.library").warning("the line is noisy")
    if ctx.attempt == 1:
        raise StepError("try again", error_class="transient")


@step("watched.pay")
def pay(amount: int) -> dict[str, int]:
    if amount == 13:
        raise TimeoutError("the bank did not answer")
    return {"paid": amount}


@step("watched.send")
def send() -> None:
    raise TimeoutError("no reply")


@send.probe(settle=0)
def find_sent() -> Committed:
    return Committed({})


@step("watched.block")
def block(until: str) -> None:
    while not Path(until).exists():
        time.sleep(0.01)


@step("watched.leak")
def leak(ctx: Context) -> None:
    secret = ctx.resource("bank").credential
    ctx.log.info("using %s", secret)
    raise ValueError(f"refused {secret}")


@step("watched.note")
def note(ctx: Context) -> None:
    ctx.note(account=2**62 + 1)


@step("watched.doubt")
def doubt(until: str) -> None:
    raise TimeoutError("no reply")


@doubt.probe(patience=0.01)
def cannot_tell(until: str) -> Committed:
    block(until)
    raise ConnectionError("the bank is closed")


@step("watched.talk")
def talk(script: str) -> None:
    """Prints each numbered file of the folder as it appears, until there is one called `end`."""
    turn = 0
    while not Path(script, "end").exists():
        if (said := Path(script, str(turn))).exists():
            print(said.read_text(), flush=True)
            turn += 1
        time.sleep(0.01)


@step("watched.check")
def check(row: dict, mended: str) -> dict[str, int]:
    """`mended` is only a part of a path, as a resume reruns a step whose input names a changed file."""
    print("checking", row["name"])
    if row["amount"] < 0 and not Path(f"{mended}.ok").exists():
        raise StepError(f"{row['name']} is overdrawn", error_class="invalid_input")
    return {"doubled": 2 * row["amount"]}


@step("watched.transfer")
def transfer(seller: str, amount: int) -> None:
    raise TimeoutError("the bank did not answer")


@step("watched.charge")
def charge(ctx: Context) -> None:
    ctx.charge("0.40")


@step("watched.report")
def report(ctx: Context, source: File) -> dict[str, File | Folder]:
    (page := ctx.folder / "résumé 1.html").write_text("<script>window.ran=1</script>" + source.read_text())
    (large := ctx.folder / "large.bin").write_bytes(source.read_bytes().ljust(LARGE))
    (folder := ctx.folder / "site").mkdir()
    (folder / "empty").mkdir()
    (folder / "run.sh").write_text("true")
    (folder / "run.sh").chmod(0o755)
    (folder / "link").symlink_to("run.sh")
    ctx.artifact("summary").write_text("kept where the document says")
    return {"page": File(page), "large": File(large), "site": Folder(folder)}


@step("watched.pay_to")
def pay_to(payee: str) -> dict[str, str]:
    raise TimeoutError("the bank did not answer")
