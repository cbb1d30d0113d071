"""Three stages for each file, a merge for each sample, and a report. A file that says `bad` fails."""

from itertools import groupby

from chordal import Context, File, Item, StepError, list_files, step, workflow


def written(ctx, name, text):
    (ctx.folder / name).write_text(text, "utf-8")
    return File(ctx.folder / name)


@step
def check(ctx: Context, text: File) -> File:
    if text.read_text() == "bad":
        raise StepError("it is bad")
    return written(ctx, text.name, text.read_text().strip())


@step
def shout(ctx: Context, text: File) -> File:
    return written(ctx, text.name, text.read_text().upper())


@step
def mirror(ctx: Context, text: File) -> File:
    return written(ctx, text.name, text.read_text()[::-1])


@workflow
def prepare(text: File) -> File:
    return mirror(shout(check(text)))


@step
def by_sample(items: list[Item[File, File]]) -> list[dict]:
    groups = groupby((item.value for item in items if item.value), lambda file: file.name.partition("_")[0])
    return [{"name": name, "parts": list(parts)} for name, parts in groups]


@step
def merge(ctx: Context, sample: dict) -> File:
    return written(ctx, sample["name"], "\n".join(part.read_text() for part in sample["parts"]))


@step
def report(ctx: Context, samples: list[File]) -> File:
    return written(ctx, "report.txt", "".join(f"{one.name} {one.digest}\n" for one in samples))


@workflow
def samples(folder: str) -> File:
    items = prepare.try_map(list_files("*.txt", under=folder))
    return report(merge.map(by_sample(items), key="name"))
