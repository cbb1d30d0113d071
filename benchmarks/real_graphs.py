"""Graphs of production runs on 32 slots, with their times scaled so that the ideal schedule takes 20 s.

Each node of a graph has impl="bench.work" and a `seconds` property. The ideal is a first-come schedule
with no overhead.
"""

import argparse
import heapq
import json
import time
from collections import defaultdict, deque
from pathlib import Path

from fleet import Fleet
from lxml import etree

WORKERS, SLOTS, IDEAL = 2, 16, 20.0
WARM_UP = (
    b'<harness xmlns="https://harnessxml.com/spec/1.0" id="warm" specVersion="1.0"><nodes>'
    b'<node id="each" type="loop"><loop kind="times" count="64" maxIterations="64" maxConcurrency="64">'
    b'<body ref="nap"/></loop></node><node id="nap" type="task" impl="bench.nap"/></nodes></harness>'
)


def ideal_makespan(path, slots):
    document = etree.parse(path)
    seconds = {
        node.get("id"): float(node.find(".//{*}property").get("value")) for node in document.iter("{*}node")
    }
    successors, waits_for = defaultdict(list), dict.fromkeys(seconds, 0)
    for edge in document.iter("{*}edge"):
        successors[edge.get("from")].append(edge.get("to"))
        waits_for[edge.get("to")] += 1
    ready, running, now = deque(node for node, count in waits_for.items() if not count), [], 0.0
    while ready or running:
        while ready and len(running) < slots:
            node = ready.popleft()
            heapq.heappush(running, (now + seconds[node], node))
        now, node = heapq.heappop(running)
        for successor in successors[node]:
            waits_for[successor] -= 1
            if not waits_for[successor]:
                ready.append(successor)
    return now


def measure(path):
    """Returns the time taken as a multiple of the ideal."""
    with Fleet(WORKERS, SLOTS, BENCH_SCALE=str(IDEAL / ideal_makespan(path, WORKERS * SLOTS))) as fleet:
        fleet.result(WARM_UP)
        started = time.perf_counter()
        fleet.result(path)
        return (time.perf_counter() - started) / IDEAL


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="+", type=Path)
    for graph in parser.parse_args().graphs:
        print(json.dumps({"graph": graph.stem, "times_ideal": round(measure(graph), 3)}), flush=True)
