"""Counts the words of each text, merges the counts by sample, and reports on each sample."""

import json
from collections import Counter
from itertools import groupby
from unicodedata import normalize

from chordal import Context, File, command, list_files, step, workflow


@command(r"tr -s ' \t\r' '\n' < {text} > {out}", out="{text.stem}.words")
def split(text: File) -> File: ...


@step
def count(ctx: Context, words: File) -> File:
    counts = Counter(normalize("NFC", words.read_text()).casefold().split()).items()
    (path := ctx.folder / f"{words.stem}.tsv").write_text("".join(f"{w}\t{n}\n" for w, n in counts), "utf-8")
    return File(path)


@command("sort {table} | gzip -n > {out}", out="{table.name}.gz")
def pack(table: File) -> File: ...


@workflow(cache=True)
def prepare(text: File) -> File:
    return pack(count(split(text)))


@step
def by_sample(tables: list[File]) -> list[dict]:
    named = sorted((table.name.rpartition("_")[0], table) for table in tables)
    return [{"name": name, "tables": [t for _, t in rows]} for name, rows in groupby(named, lambda r: r[0])]


@command("gzip -dc {sample.tables} | sort > {out}", out="{sample.name}.tsv", cache=True)
def merge(sample: dict) -> File: ...


@step(cache=True)
def report(ctx: Context, samples: list[File]) -> File:
    totals = {one.stem: sum(map(int, one.read_text().split()[1::2])) for one in samples}
    (path := ctx.folder / "report.json").write_text(json.dumps(totals, ensure_ascii=False, indent=1), "utf-8")
    return File(path)


@workflow
def pipeline(folder: str) -> File:
    return report(merge.map(by_sample(prepare.map(list_files("*_*.[tT][xX][tT]", under=folder))), key="name"))
