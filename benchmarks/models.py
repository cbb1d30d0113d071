"""2,000 calls to a model that takes 2 s, 500 at a time in one process: as they are, and under four kills."""

import asyncio
import json
import sys
import time
from contextlib import suppress

import psutil
from fleet import Fleet, result_in
from peers import common

from chordal import Expr, Workflow

CALLS, AT_ONCE, SECONDS, KILLS = 2_000, 500, 2.0, 4
ANSWER = {"model": "m", "choices": [{"message": {"content": "Yes."}, "finish_reason": "stop"}]}


async def serve(port):
    """Stands in for the model."""
    body = json.dumps(ANSWER).encode()
    reply = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s"

    async def answer(reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := (await reader.readuntil(b"\r\n\r\n")).lower():
                await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
                await asyncio.sleep(SECONDS)
                writer.write(reply % (len(body), body))
        writer.close()

    await (await asyncio.start_server(answer, common.HOST, port, backlog=2 * AT_ONCE)).serve_forever()


def asking(port, calls):
    flow = Workflow("models")
    uri = f"http://{common.HOST}:{port}/v1"
    model = flow.resource("model", "model", uri=uri, properties={"model": "m"}, credential="MODEL_KEY")
    options = {"inputs": {"number": Expr("index")}, "outputs": ["text"], "resources": {"model": model}}
    ask = flow.task("ask", "chordal.inference", config={"prompt": "Is this number even?"}, **options)
    flow.sink("end", after=flow.repeat("each", calls, ask, max_concurrency=AT_ONCE))
    return flow


def measure(kills):
    environment = {
        "CHORDAL_ALLOW": "inference",
        "CHORDAL_ASYNC_SLOTS": str(AT_ONCE),
        "MODEL_KEY": "a long word",
    }
    with Fleet(1, 1, **environment) as fleet:
        port = fleet.port()
        fleet.start(sys.executable, __file__, port, port=port)
        result_in(fleet.client.submit(asking(port, 1)).wait(60))  # The client's first run imports Celery.
        before, started, most = fleet.processor_seconds(), time.monotonic(), 0
        run = fleet.client.submit(asking(port, CALLS))
        for _ in range(kills):
            time.sleep(1.5 * SECONDS)
            worker = fleet.workers.pop()
            for process in [*psutil.Process(worker.pid).children(recursive=True), worker]:
                process.kill()
            fleet.workers.append(fleet.start(*worker.args, env=fleet.environment))
        while True:
            with suppress(TimeoutError):
                result_in(run.wait(1.0))
                break
            most = max(most, fleet.workers_megabytes())
        seconds, used = time.monotonic() - started, fleet.processor_seconds()["workers"] - before["workers"]
    print(f"| {kills} | {seconds:.2f} | {most} | {'' if kills else f'{used:.1f}'} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        asyncio.run(serve(int(sys.argv[1])))
    print("| Kills | Seconds | Worker's MB | Worker's CPU seconds |\n|---|---|---|---|")
    measure(0)
    measure(KILLS)
