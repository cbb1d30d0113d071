"""A small file pipeline on the virtual fleet. Each step says in `CALLS` that it ran."""

import time
from dataclasses import dataclass

from chordal import Context, File, Folder, StepError, step, workflow
from chordal.testing.virtual import VirtualFleet
from support.typed import Stage

CALLS = []
NAMES = [f"{sample} {part}" for sample in ("a", "b", "标本") for part in (1, 2)]


def written(ctx, name, text):
    (ctx.folder / name).write_text(text)
    return File(ctx.folder / name)


@dataclass
class Sample:
    name: str
    parts: list[File]


@step
def find(folder: Folder) -> list[File]:
    CALLS.append("find")
    return folder.files()


@step
def strip(ctx: Context, text: File) -> File:
    CALLS.append(f"strip {text.name}")
    if text.read_text() == "bad":
        raise StepError("it is bad")
    return written(ctx, text.name, text.read_text().strip())


@step
def shout(ctx: Context, text: File) -> File:
    CALLS.append(f"shout {text.name}")
    return written(ctx, text.name, text.read_text().upper())


@step
def count(text: File) -> int:
    CALLS.append(f"count {text.name}")
    return len(text.read_text())


@step
def group(texts: list[File]) -> list[Sample]:
    CALLS.append("group")
    names = sorted({text.name.split()[0] for text in texts})
    return [Sample(name, [text for text in texts if text.name.split()[0] == name]) for name in names]


@step
def merge(ctx: Context, name: str, parts: list[File]) -> File:
    CALLS.append(f"merge {name}")
    return written(ctx, "merged.txt", "\n".join(part.read_text() for part in parts))


@workflow
def merged(sample: Sample) -> File:
    return merge(sample.name, sample.parts)


@workflow
def pipeline(folder: Folder) -> list[File]:
    shouted = shout.map(strip.map(find(folder), key="name"), key="name")
    return merged.map(group(shouted), key="name")


class _OnTheRealClock(VirtualFleet):
    """Files' times are compared with the ledger's."""

    now = property(lambda _: time.time(), lambda *_: None)


class Pipeline:
    def __init__(self, folder, store=None):
        self.data, self.store = folder / "data", store or folder / "store"
        self.data.mkdir()
        self.write({f"{name}.txt": name for name in NAMES})
        self.stage = Stage(store=str(self.store))
        self.stage.fleet.__class__ = _OnTheRealClock
        self.client = self.stage.client
        self.client.engine.store.join()

    def write(self, texts):
        for name, text in texts.items():
            (self.data / name).write_text(text)

    def run(self, flow, **inputs):
        CALLS.clear()
        return self.stage.submit(flow, **inputs)

    def fork(self, run, rerun=(), **inputs):
        CALLS.clear()
        return self.stage.work(run.fork(inputs=inputs, rerun=rerun))
