"""Writes the example's text files, or changes a few of them."""

import argparse
import random
from pathlib import Path

WORDS = ("amber", "brook", "cedar", "dune", "ember", "fern", "glen", "heath", "café", "река", "森")
SAMPLES = ("Zoë Müller", "Київ north", "東京 bay", "O'Hara & sons", "-draft", "القاهرة")
PARTS = 30
"""How many files a sample has."""


def write(folder: Path, count: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    chance = random.Random(0)
    for number in range(count):
        sample, part = divmod(number, PARTS)
        name = f"{SAMPLES[sample % len(SAMPLES)]} {sample}_{part:02}.txt"
        (folder / name).write_text(" ".join(chance.choices(WORDS, k=chance.randint(50, 500))), "utf-8")


def change(folder: Path, count: int) -> list[Path]:
    paths = sorted(folder.glob("*.txt"))
    chosen = sorted(random.Random(0).sample(paths, min(count, len(paths))))
    for path in chosen:
        path.write_bytes(path.read_bytes() + b" more")
    return chosen


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("write", "change"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("count", type=int)
    given = parser.parse_args()
    if given.action == "write":
        write(given.folder, given.count)
    else:
        print(*change(given.folder, given.count), sep="\n")
