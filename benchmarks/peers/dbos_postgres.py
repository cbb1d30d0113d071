"""DBOS Transact on PostgreSQL with its default fsync and synchronous_commit.

local:  workflows and their steps run in the submitting process.
queued: workflows are queued to two worker processes; steps stay with their workflow.
spread: every step is queued too, so one workflow can use the whole fleet.
"""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import common
import psycopg
from dbos import DBOS, DBOSClient

threads = ThreadPoolExecutor(common.THREADS * common.WORKERS)


@DBOS.step()
def add(x, y):
    return x + y


@DBOS.step()
async def add_async(x, y):
    return x + y


@DBOS.step()
async def call(x, y):
    await asyncio.sleep(common.PAUSE)
    return x + y


@DBOS.step()
async def block(x, y):
    await asyncio.get_running_loop().run_in_executor(threads, time.sleep, common.BRIEF_PAUSE)
    return x + y


@DBOS.step()
async def total_async(values):
    return sum(values)


@DBOS.workflow(name="chain")
def chain(n):
    value = 0
    for _ in range(n):
        value = add(value, 1)
    return value


@DBOS.workflow(name="fan")
async def fan(x, addends):
    root = await add_async(x, 1)
    return await total_async(await asyncio.gather(*(add_async(root, i) for i in addends)))


@DBOS.workflow(name="calls")
async def calls(n, blocks=False):
    root, slow = await add_async(0, 1), block if blocks else call
    return await total_async(await asyncio.gather(*(slow(root, i) for i in range(n))))


# A queued step is a bare child workflow: its result is recorded all the same,
# with one checkpoint fewer than a workflow that wraps a step.
@DBOS.workflow()
def add_child(x, y):
    return x + y


@DBOS.workflow()
def total_child(values):
    return sum(values)


def child(function, *args):
    return DBOS.enqueue_workflow("steps", function, *args)


def result(handle):
    return handle.get_result(polling_interval_sec=float(os.environ["PEER_POLL"]))


@DBOS.workflow(name="spread_chain")
def spread_chain(n):
    value = 0
    for _ in range(n):
        value = result(child(add_child, value, 1))
    return value


@DBOS.workflow(name="spread_fan")
def spread_fan(x, addends):
    root = result(child(add_child, x, 1))
    handles = [child(add_child, root, i) for i in addends]
    return result(child(total_child, [result(handle) for handle in handles]))


def launch(url, executor):
    DBOS(
        config={
            "name": "peer",
            "system_database_url": url,
            "executor_id": executor,
            "application_version": "1",
            "enable_otlp": False,
            "log_level": "WARNING",
        }
    )
    DBOS.launch()


def serve(url, ready_file):
    launch(url, Path(ready_file).name)
    poll, slots = float(os.environ["PEER_POLL"]), int(os.environ["PEER_SLOTS"])
    for name in ["workflows"] + (["steps"] if os.environ["PEER_MODE"] == "spread" else []):
        DBOS.register_queue(name, polling_interval_sec=poll, worker_concurrency=slots)
    Path(ready_file).touch()
    threading.Event().wait()


def start_postgres(scratch, delay):
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    scratch.dir.chmod(0o711)
    data = scratch.dir / "postgres"
    data.mkdir()
    if user:
        subprocess.run(["chown", user, data], check=True)
    initdb = [common.binary("initdb"), "-D", data, "-U", "peer", "-A", "trust", "-E", "UTF8"]
    subprocess.run(initdb, cwd=data, user=user, stdout=scratch.log, check=True)
    port = scratch.port()
    scratch.start(
        common.binary("postgres"), "-D", data, "-h", common.HOST, "-p", port, "-k", "",
        port=port, user=user, stop=signal.SIGQUIT,
    )  # fmt: skip
    url = f"postgresql://peer@{common.HOST}:{scratch.delayed(port, delay)}/postgres"

    def accepting():
        try:
            psycopg.connect(url).close()
        except psycopg.OperationalError:
            return False
        return True

    common.wait_until(accepting, "PostgreSQL")
    return url


def measure_local(scratch, url, args):
    launch(url, "local")
    scratch.callback(DBOS.destroy)
    run = scratch.enter_context(asyncio.Runner()).run

    async def diamonds(inputs):
        return await asyncio.gather(*(fan(x, [1, 2]) for x in inputs))

    common.measure(
        "dbos",
        args,
        chain=chain,
        fan=lambda n: run(fan(0, list(range(n)))),
        diamonds=lambda inputs: run(diamonds(inputs)),
        calls=lambda n: run(calls(n)),
        blocking=lambda n: run(calls(n, True)),
    )


def measure_workers(scratch, url, args):
    os.environ.update(PEER_POLL=str(args.poll), PEER_SLOTS=str(args.slots), PEER_MODE=args.mode)
    for i in range(common.WORKERS):
        ready = scratch.dir / f"worker-{i}"
        scratch.start(sys.executable, Path(__file__).resolve(), "--serve", url, ready)
        common.wait_until(ready.exists, "a worker")
    client = DBOSClient(system_database_url=url)
    scratch.callback(client.destroy)
    prefix = "spread_" if args.mode == "spread" else ""

    def submit(name, *inputs):
        return client.enqueue({"queue_name": "workflows", "workflow_name": prefix + name}, *inputs)

    common.measure(
        "dbos",
        args,
        chain=lambda n: result(submit("chain", n)),
        fan=lambda n: result(submit("fan", 0, list(range(n)))),
        diamonds=lambda inputs: [result(h) for h in [submit("fan", x, [1, 2]) for x in inputs]],
        calls=lambda n: result(submit("calls", n)),
        blocking=lambda n: result(submit("calls", n, True)),
        warm=100,
    )


def main():
    p = common.parser(__doc__, can_delay=True)
    p.add_argument("--mode", choices=["local", "queued", "spread"], default="local")
    p.add_argument("--poll", type=float, default=0.01, help="seconds; DBOS's own default is 1")
    p.add_argument("--slots", type=int, default=128, help="worker_concurrency of each queue")
    args = p.parse_args()
    with common.Scratch() as scratch:
        url = start_postgres(scratch, args.delay)
        (measure_local if args.mode == "local" else measure_workers)(scratch, url, args)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(*sys.argv[2:])
    else:
        main()
