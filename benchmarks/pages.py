"""How soon Flower's pages answer, as Chromium sees them. A Flower that has just started is asked.

`lists` opens each page, and searches and sorts each list, with many runs and questions stored.
`run` opens a very large run: live, and then sealed.
"""

import argparse
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import msgspec
import psutil
import workflows

from chordal import Workflow
from chordal.evidence.sealing import seal
from chordal_shared.ledger.lists import RunList
from chordal_shared.model.records import Sealed

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.browser import chromium
from support.fleet import Fleet
from support.flower import flower

STAGES = {"heading": "h1", "graph": ".box", "coloured": ".box.SUCCEEDED"}
ROW, CARD, NOTHING = "tbody tr", "article", "p.empty"
PAGES = {
    "/runs": ROW,
    "/runs?outcome=failed": ROW,
    "/runs?sort=submitted": ROW,
    "/runs?sort=run": ROW,
    "/runs?sort=workflow": ROW,
    "/runs/claim-0": CARD,
    "/inbox": CARD,
    "/inbox?as=table": ROW,
    "/inbox?as=table&sort=-run": ROW,
    "/inbox?mine=true&sort=deadline": CARD,
    "/effects": NOTHING,
    "/schedules": NOTHING,
    "/workers": "main",
    "/tasks": "main",
    "/broker": "main",
}
SEARCHES = [
    ("/runs", "nothing-at-all", NOTHING),
    ("/runs", "order-0000000", f"{ROW}:only-child"),
    ("/runs", "order", f"{ROW} a[href*=order]"),
    ("/inbox", "nothing-at-all", NOTHING),
    ("/inbox", "payee-0000000", f"{CARD}:only-child"),
    ("/inbox?as=table", "payee-0000000", f"{ROW}:only-child"),
]


def store_ended_runs(ledger, count):
    """Writes only what Redis keeps of a sealed run, which is all that a list reads."""
    keys, first = ledger.keys, round(ledger.now() * 1000) - 1000 * count
    for start in range(0, count, 5000):
        commands = []
        for n in range(start, min(start + 5000, count)):
            run, at = f"order-{n:07}", first + 1000 * n
            place = RunList(f"flow-{n % 20}", "failed" if n % 97 == 0 else "succeeded")
            summary = Sealed("0" * 64, place.workflow, place.outcome, "removed", by="ana", ended=at / 1000)
            commands += [
                ("HSET", keys.sealed, run, msgspec.json.encode(summary)),
                ("ZADD", keys.listed(place.name), at, run),
                ("HSET", keys.lists, place.name, at),
            ]
        ledger.connection.batch(commands)


def ask_questions(client, count):
    """Each is in a run of its own, which is the most work for a search."""
    flow = Workflow("claims")
    claim = flow.source("claim", outputs={"payee": "string", "amount": "integer"})
    inputs = {"payee": claim["payee"], "amount": claim["amount"]}
    flow.approval("review", inputs=inputs, name="Approve the claim", deadline=86400, allow_submitter=True)
    claims = [{"payee": f"payee-{n:07}", "amount": n} for n in range(count)]
    client.submit_many(flow, claims, [f"claim-{n}" for n in range(count)])


@contextmanager
def timed(site, page, what, selector):
    """Prints how long it took for the selector to match, and how much of that was Flower's processor time."""
    process = psutil.Process(site.process.pid)
    started, used = time.perf_counter(), sum(process.cpu_times()[:2])
    yield
    page.wait_for_function("selector => document.querySelector(selector)", arg=selector)
    print(f"{what:48} {time.perf_counter() - started:.2f} s ({sum(process.cpu_times()[:2]) - used:.2f} s)")


def time_lists(fleet, browser, sizes):
    store_ended_runs(fleet.client.engine.ledger, sizes.runs)
    ask_questions(fleet.client, sizes.questions)
    with flower(fleet=fleet) as site, browser.new_page(base_url=site.url) as page:
        page.goto(site.link)
        print(f"{site.get('/api/v1/inbox', limit=1)['total']:,} questions; Flower's own time is in brackets")
        for address, selector in PAGES.items():
            with timed(site, page, address, selector):
                page.goto(address)
        for address, words, selector in SEARCHES:
            page.goto(address)
            page.wait_for_selector(f"{ROW}, {CARD}")
            with timed(site, page, f"{address}, searching for {words}", selector):
                page.get_by_role("searchbox").fill(words)


def time_opening(fleet, browser, label):
    with flower(fleet=fleet) as site, browser.new_page(base_url=site.url) as page:
        page.goto(site.link)
        page.wait_for_selector("tbody tr")
        for run_id in ("loop", "nodes"):
            started, times = time.perf_counter(), []
            page.goto(f"/runs/{run_id}")
            for stage, selector in STAGES.items():
                page.wait_for_function(f"() => document.querySelector('{selector}')")
                times.append(f"{stage} {time.perf_counter() - started:.2f} s")
            started = time.perf_counter()
            page.get_by_role("link", name="Timeline").click()
            page.wait_for_function("() => document.querySelector('.bar')")
            times.append(f"then the timeline {time.perf_counter() - started:.2f} s")
            print(f"{run_id}, {label}: {', '.join(times)}")


def time_large_run(fleet, browser, sizes):
    worker, client, steps = fleet.start_worker(2), fleet.client, sizes.steps
    client.submit(workflows.fan_as_loop(steps), {"items": list(range(steps))}, "loop").wait()
    client.submit(workflows.fan_of_nodes(steps), run_id="nodes").wait()
    worker.terminate()
    time_opening(fleet, browser, "in Redis")
    for run_id in ("loop", "nodes"):
        seal(client.engine, run_id)
    time_opening(fleet, browser, "sealed")


PARTS = {"lists": time_lists, "run": time_large_run}


def main(arguments):
    modules = [Path(__file__).resolve().with_name("steps.py")]
    for part in [arguments.part] if arguments.part else PARTS:
        with (
            tempfile.TemporaryDirectory() as folder,
            Fleet(folder, modules, store=f"{folder}/store", lease=60, seal_after=3600) as fleet,
            chromium() as browser,
        ):
            PARTS[part](fleet, browser, arguments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--questions", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=100_000)
    main(parser.parse_args())
