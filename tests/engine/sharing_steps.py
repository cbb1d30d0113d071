"""Steps for a fleet that is shared. With RELEASE=new, some of them take or give other things."""

import asyncio
import os

from chordal import step
from support.operating_steps import record, work

step("share.one", cpus=1)(lambda ctx: work(ctx))
step("share.three", cpus=3, memory="100M")(lambda ctx: work(ctx))


@step("share.wait")
async def wait(ctx):
    record(ctx, "start")
    await asyncio.sleep(float(ctx.config["seconds"]))
    record(ctx, "end")


if os.environ.get("RELEASE") == "new":

    @step("share.pay", idempotent=False)
    def pay(ctx, amount: int, currency: str):
        record(ctx, "start")

else:

    @step("share.pay", idempotent=False)
    def pay(ctx, amount: int):
        record(ctx, "start")
