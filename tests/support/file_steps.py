"""Steps and workflows for the tests of files that use real workers."""

import os
import signal
from pathlib import Path

from chordal import Context, File, step, workflow

MEGABYTE = 1 << 20


@step
def make(ctx: Context, megabytes: int) -> File:
    with (ctx.folder / "большой файл").open("wb") as file:
        for _ in range(megabytes):
            file.write(b"a" * MEGABYTE)
    return File(ctx.folder / "большой файл")


@step
def shout(ctx: Context, text: File) -> File:
    with text.open("rb") as source, (ctx.folder / text.name).open("wb") as target:
        while chunk := source.read(MEGABYTE):
            target.write(chunk.upper())
    return File(ctx.folder / text.name)


@step
async def count(text: File) -> int:
    assert text._ref in text._opener._paths, "it should have been fetched off the loop"
    with text.open("rb") as source:
        return sum(chunk.count(b"A") for chunk in iter(lambda: source.read(MEGABYTE), b""))


@step
def join(texts: list[File]) -> str:
    return "".join(text.read_text() for text in texts)


@step
def killed_once(ctx: Context, text: File, mark: str) -> File:
    """The first attempt dies once its result has been copied, and before the copy has its name."""
    if not Path(mark).exists():
        Path(mark).write_text(str(ctx.folder))
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    made = shout(ctx, text)
    os.link(made, ctx.folder / "second name")
    return made


@workflow
def three_steps(megabytes: int) -> int:
    return count(shout(make(megabytes)))


@workflow
def joining(texts: list[File]) -> str:
    return join(shout.map(texts, key="name"))


@workflow
def dying(text: File, mark: str) -> File:
    return killed_once(text, mark)
