"""Draws the medians that `run.py --json FILE` wrote: `python chart.py FILE > speed.svg`."""

import json
import sys
from html import escape
from pathlib import Path

TITLES = {
    "chain": "Chain of 1,000: steps a second",
    "fan": "Fan of 10,000: steps a second",
    "calls": "10,000 steps that wait 0.1 s: steps a second",
    "small": "500 small runs: runs a second",
    "sustained": "30,000 small runs: runs a second",
    "latency": "One small run: milliseconds (less is better)",
}
SHOWN = {
    "Chordal": "Chordal",
    "Restate": "Restate",
    "DBOS": "DBOS",
    "Temporal": "Temporal",
    "Celery": "Celery canvas",
    "Dask": "Dask (not durable)",
}
WIDTH, LABEL, BAR, ROW = 440, 125, 240, 24


def best(figures, workload, system):
    """A peer's best configuration, and Chordal's plain one."""
    rows = (
        [figures[system]]
        if system == "Chordal"
        else [row for name, row in figures.items() if name.startswith(system)]
    )
    return (min if workload == "latency" else max)(
        (row[workload] for row in rows if workload in row), default=None
    )


def panel(figures, workload, left, top):
    bars = {label: figure for system, label in SHOWN.items() if (figure := best(figures, workload, system))}
    yield f'<text x="{left}" y="{top}" font-weight="bold">{TITLES[workload]}</text>'
    for row, (label, figure) in enumerate(bars.items()):
        y, length = top + 12 + row * ROW, max(BAR * figure / max(bars.values()), 1)
        colour = "#27813f" if label == "Chordal" else "#a9b0b8"
        yield f'<text x="{left}" y="{y + 13}">{escape(label)}</text>'
        yield f'<rect x="{left + LABEL}" y="{y}" width="{length:.0f}" height="17" rx="2" fill="{colour}"/>'
        shown = f"{figure:.1f}" if workload == "latency" else f"{figure:,.0f}"
        yield f'<text x="{left + LABEL + length + 6:.0f}" y="{y + 13}">{shown}</text>'


def main(path):
    figures = json.loads(Path(path).read_text())
    height = 50 + ROW * sum(best(figures, "chain", system) is not None for system in SHOWN)
    size = f'width="{2 * WIDTH}" height="{3 * height}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">')
    print(f'<rect {size} fill="white"/>')
    for place, workload in enumerate(TITLES):
        print(*panel(figures, workload, 14 + place % 2 * WIDTH, 26 + place // 2 * height), sep="\n")
    print("</svg>")


if __name__ == "__main__":
    main(*sys.argv[1:])
