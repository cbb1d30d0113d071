"""A small cached pipeline over a folder of texts."""

from pathlib import Path

from chordal import Context, File, list_files, step, workflow

STEPS = Path(__file__)


@step("texts.shout")
def shout(ctx: Context, text: File) -> File:
    (path := ctx.folder / f"{text.stem}.loud").write_text(text.read_text().upper())
    return File(path)


@step("texts.ordered")
def ordered(texts: list[File]) -> list[File]:
    return sorted(texts, key=lambda text: text.name)


@workflow(cache=True)
def prepare(text: File) -> File:
    return shout(text)


@workflow
def shouting(folder: str) -> list[File]:
    return ordered(prepare.map(list_files("*.txt", under=folder)))
