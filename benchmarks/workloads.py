"""Chordal on the workloads of `peers/common.py`, through `Client`. The time includes planning."""

import threading
import time
from contextlib import contextmanager
from functools import cache, partial

import flows
import workflows
from fleet import Fleet, result_in, result_of
from peers import common

from chordal_shared.ledger import ended

WINDOW = 250
"""The sustained load submits this many runs before it waits for the previous ones."""


@contextmanager
def sampling(read, seconds):
    """Yields a list that gains what `read` returns: at the start, at that interval, and at the end."""
    samples, done = [read()], threading.Event()

    def sample():
        while not done.wait(seconds):
            samples.append(read())

    (thread := threading.Thread(target=sample)).start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
    samples.append(read())


@contextmanager
def observing(fleet, workload):
    """Yields the figures that go beside the time, which are filled in when the block ends."""
    figures, before = {}, fleet.processor_seconds()
    if workload == "calls":
        # Telling shared pages apart takes long enough to slow the run, so that is done once, after it.
        with sampling(fleet.workers_resident_megabytes(), 0.1) as samples:
            yield figures
        figures["workers_mb"] = fleet.workers_megabytes() + max(samples) - samples[-1]
    elif workload == "sustained":
        with sampling(fleet.redis_megabytes, 2.0) as samples:
            yield figures
        figures.update(redis_mb=max(samples), redis_mb_over_time=samples)
    else:
        yield figures
    after = fleet.processor_seconds()
    figures["cpu_seconds"] = {name: round(after[name] - before[name], 2) for name in after}


def main():
    parser = common.parser(__doc__, can_delay=True)
    parser.add_argument("--fan", choices=["loop", "nodes", "non-idempotent"], default="loop")
    parser.add_argument(
        "--limit", action="store_true", help="put payments under a limit that they never reach"
    )
    parser.add_argument(
        "--one-by-one", action="store_true", help="call `submit` and `wait` for each small run"
    )
    parser.add_argument("--typed", action="store_true", help="write chain, fan and small with @workflow")
    parser.add_argument("--slots", type=int, default=1, help="processes of each worker")
    parser.add_argument("--async-slots", type=int)
    parser.add_argument("--no-store", action="store_true", help="leave finished runs unsealed in Redis")
    parser.add_argument("--replicated", action="store_true", help="with two replicas and three Sentinels")
    args = parser.parse_args()
    if args.replicated and args.delay:
        parser.error("--replicated and --delay cannot be combined")
    if args.typed and (args.fan != "loop" or args.workload in ("calls", "blocking", "payments")):
        parser.error("--typed has only the plain chain, fan and diamond")
    chain, nodes, diamond = cache(workflows.chain), cache(workflows.fan_of_nodes), workflows.diamond()
    # Writing the XML is the author's work, not the orchestrator's.
    if args.workload == "chain" or args.fan == "nodes":
        (chain if args.workload == "chain" else nodes)(args.n or common.SIZES[args.workload])
    if args.typed:
        chain, diamond = flows.chain, flows.diamond
    most = common.THREADS if args.workload == "blocking" else common.OVERLAP
    overlap = {"CHORDAL_ASYNC_SLOTS": str(args.async_slots or most)}
    with Fleet(
        slots=args.slots, store=not args.no_store, delay=args.delay, replicated=args.replicated, **overlap
    ) as fleet:
        client = fleet.client

        def loop(n, **options):
            return fleet.result(
                (flows if args.typed else workflows).fan_as_loop(n, **options), {"items": list(range(n))}
            )

        def fan(n):
            return fleet.result(nodes(n)) if args.fan == "nodes" else loop(n, idempotent=args.fan == "loop")

        def submit(inputs):
            if args.one_by_one or len(inputs) == 1:
                return [client.submit(diamond, {"x": x}) for x in inputs]
            return client.submit_many(diamond, [{"x": x} for x in inputs])

        def results_of(runs):
            if args.one_by_one or len(runs) == 1:
                return list(map(result_of, runs))
            return list(map(result_in, client.wait_many(runs, 1800)))

        def diamonds(inputs):
            return results_of(submit(inputs))

        def sustained(inputs):
            results, earlier = [], []
            for first in range(0, len(inputs) + WINDOW, WINDOW):
                latest = submit(inputs[first : first + WINDOW])
                results += results_of(earlier)
                earlier = latest
            while not args.no_store and ended.count(client.engine.ledger):
                time.sleep(0.02)
            return results

        common.measure(
            "chordal",
            args,
            lambda n: fleet.result(chain(n)),
            fan,
            diamonds,
            calls=partial(loop, impl="bench.call"),
            blocking=partial(loop, impl="bench.block"),
            payments=partial(loop, impl="bench.pay", limit=1_000_000 if args.limit else None),
            sustained=sustained,
            observing=partial(observing, fleet),
        )


if __name__ == "__main__":
    main()
