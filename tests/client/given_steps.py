"""Steps for the values and addresses that people give a run."""

from chordal import step


@step("given.write")
def write(ctx):
    ctx.artifact("o").write_text(str(ctx.iteration))


@step("given.lost", idempotent=False)
def lost():
    raise TimeoutError


@step("given.caller")
def caller(ctx):
    return {"answer": ctx.call(lost, "send", {})}
