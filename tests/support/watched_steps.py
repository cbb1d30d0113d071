"""Steps that end in each of the ways that an operator has to be shown."""

import logging
import time
from pathlib import Path

from chordal import Committed, Context, StepError, step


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
