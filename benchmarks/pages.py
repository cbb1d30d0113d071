"""How soon Flower, never having seen it, shows a very large run: live, and then sealed. Needs Chromium."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import workflows

from chordal.evidence.sealing import seal

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.browser import chromium
from support.fleet import Fleet
from support.flower import flower

STAGES = {"heading": "h1", "graph": ".box", "coloured": ".box.SUCCEEDED"}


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
            print(f"{run_id}, {label}: {', '.join(times)}")


def main(steps):
    modules = [Path(__file__).resolve().with_name("steps.py")]
    with (
        tempfile.TemporaryDirectory() as folder,
        Fleet(folder, modules, store=f"{folder}/store", lease=60, seal_after=3600) as fleet,
        chromium() as browser,
    ):
        worker, client = fleet.start_worker(2), fleet.client
        client.submit(workflows.fan_as_loop(steps), {"items": list(range(steps))}, "loop").wait()
        client.submit(workflows.fan_of_nodes(steps), run_id="nodes").wait()
        worker.terminate()
        time_opening(fleet, browser, "in Redis")
        for run_id in ("loop", "nodes"):
            seal(client.engine, run_id)
        time_opening(fleet, browser, "sealed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    main(parser.parse_args().steps)
