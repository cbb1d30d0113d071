"""One Restate server, which syncs its log by default, with two worker processes."""

import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import common
import restate

peer = restate.Service("peer")
threads = ThreadPoolExecutor(common.THREADS)  # Restate would use asyncio's own pool, of six on two cores.


async def add(x, y):
    return x + y


async def call(x, y):
    await asyncio.sleep(common.PAUSE)
    return x + y


async def block(x, y):
    await asyncio.get_running_loop().run_in_executor(threads, time.sleep, common.BRIEF_PAUSE)
    return x + y


SLOW = {"calls": call, "blocking": block}


async def total(values):
    return sum(values)


@peer.handler()
async def chain(ctx: restate.Context, n: int) -> int:
    value = 0
    for _ in range(n):
        value = await ctx.run_typed("add", add, x=value, y=1)
    return value


@peer.handler()
async def share(ctx: restate.Context, job: dict) -> list:
    return await side_by_side(ctx, job["root"], job["addends"], job["slow"])


async def side_by_side(ctx, root, addends, slow):
    started = [ctx.run_typed("add", SLOW.get(slow, add), x=root, y=i) for i in addends]
    if slow:
        await restate.gather(*started)  # Awaited one by one, they would run one by one.
    return [await future for future in started]


@peer.handler()
async def fan(ctx: restate.Context, job: dict) -> int:
    """A wide fan-out is split over invocations, which is faster than one long journal."""
    root = await ctx.run_typed("add", add, x=job["x"], y=1)
    addends, size = job["addends"], job["share"]
    if len(addends) <= size:
        values = await side_by_side(ctx, root, addends, job["slow"])
    else:
        shares = [
            ctx.service_call(share, {"root": root, "addends": addends[i : i + size], "slow": job["slow"]})
            for i in range(0, len(addends), size)
        ]
        values = [value for future in shares for value in await future]
    return await ctx.run_typed("total", total, values=values)


app = restate.app([peer], protocol="bidi")


def main():
    p = common.parser(__doc__, can_delay=True)
    p.add_argument("--share", type=int, help="steps of a fan-out in one invocation")
    p.add_argument("--partitions", type=int, default=1, help="Restate's own default is 24")
    args = p.parse_args()
    args.share = args.share or (25 if args.workload in SLOW else 200)  # The best of 10, 25, 50 and 200.
    with common.Scratch() as scratch:
        ingress, admin, workers = scratch.port(), scratch.port(), scratch.port()
        scratch.start(
            common.binary("restate-server"), "--no-logo", "--listen-mode", "tcp",
            "--bind-ip", common.HOST, "--advertised-host", common.HOST, "--bind-port", scratch.port(),
            "--default-num-partitions", args.partitions, "--log-filter", "warn",
            port=admin,
            env={
                "DO_NOT_TRACK": "1",
                "RESTATE_INGRESS__BIND_ADDRESS": f"{common.HOST}:{ingress}",
                "RESTATE_ADMIN__BIND_ADDRESS": f"{common.HOST}:{admin}",
            },
        )  # fmt: skip
        scratch.start(
            sys.executable, "-m", "granian", "--interface", "asginl", "--http", "2", "--no-ws",
            "--host", common.HOST, "--port", workers, "--workers", common.WORKERS, "restate_server:app",
            port=workers,
        )  # fmt: skip
        ingress, workers = scratch.delayed(ingress, args.delay), scratch.delayed(workers, args.delay)
        run = scratch.enter_context(asyncio.Runner()).run

        async def connect():
            # More connections at once overflow the listen queue, which costs a second.
            return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=100))

        session = run(connect())
        scratch.callback(lambda: run(session.close()))

        async def post(port, path, body):
            async with session.post(f"http://{common.HOST}:{port}/{path}", json=body) as reply:
                reply.raise_for_status()
                return await reply.json()

        def ready():
            try:
                run(post(admin, "deployments", {"uri": f"http://{common.HOST}:{workers}"}))
                return run(post(ingress, "peer/chain", 1))
            except aiohttp.ClientError:
                return False

        common.wait_until(ready, "Restate")

        def fan_out(x, addends, slow=None):
            return post(ingress, "peer/fan", {"x": x, "addends": addends, "slow": slow, "share": args.share})

        async def diamonds(inputs):
            return await asyncio.gather(*(fan_out(x, [1, 2]) for x in inputs))

        common.measure(
            "restate",
            args,
            chain=lambda n: run(post(ingress, "peer/chain", n)),
            fan=lambda n: run(fan_out(0, list(range(n)))),
            diamonds=lambda inputs: run(diamonds(inputs)),
            calls=lambda n: run(fan_out(0, list(range(n)), slow="calls")),
            blocking=lambda n: run(fan_out(0, list(range(n)), slow="blocking")),
        )


if __name__ == "__main__":
    main()
