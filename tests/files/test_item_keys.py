"""A loop over files that names no key knows each item by its file."""

import random
from dataclasses import dataclass

import pytest

from chordal import Context, File, Item, Refused, step, workflow
from chordal_shared.files.item_keys import keys_by_file
from chordal_shared.files.reference import FileRef
from chordal_shared.model.operation_id import key_label
from support.pipelines import CALLS, Pipeline, count, shout, written


@pytest.fixture
def line(tmp_path):
    return Pipeline(tmp_path)


def outside(place):
    return FileRef("", place.rpartition("/")[2], 1, "a", place).to_json()


def test_files_of_one_name_get_as_many_folders_as_they_need():
    places = ["/a/x/r", "/a/y/r", "/b/x/r", "s3://b/z/r", "/a/x/s"]
    assert keys_by_file(list(map(outside, places))) == ["a/x/r", "y/r", "b/x/r", "z/r", "s"]


def test_keys_are_distinct_and_do_not_depend_on_the_order():
    chance, names = random.Random(0), ["a", "é", "e\u0301", "a (2)"]

    def file():
        name, folder = chance.choice(names), chance.choice([None, "", "/x", "/y/x", "s3://x"])
        return FileRef("", name, 1, chance.choice("ab"), None if folder is None else f"{folder}/{name}")

    for _ in range(500):
        items = [[file().to_json(), chance.randrange(2)] for _ in range(chance.randint(1, 12))]
        keys = keys_by_file(items)
        assert len(set(map(key_label, keys))) == len(items)
        assert sorted(keys_by_file(items[::-1])) == sorted(keys)


@dataclass
class Pair:
    first: File
    second: File


@step
def align(ctx: Context, pair: Pair) -> File:
    CALLS.append(f"align {pair.first.name}")
    return written(ctx, "out.bam", pair.first.read_text() + pair.second.read_text())


@workflow
def aligning(pairs: list[Pair]) -> list[Item[File, int]]:
    return count.try_map(align.map(pairs))


def test_a_record_added_at_the_front_disturbs_nothing_though_all_outputs_have_one_name(line):
    pairs = [Pair(*(File(line.data / f"{s} {part}.txt") for part in (1, 2))) for s in ("a", "b", "标本")]
    first = line.run(aligning, pairs=pairs[1:])
    second = line.fork(first, pairs=pairs)
    assert CALLS == ["align a 1.txt", "count out.bam"]
    assert [item.key for item in second.items("align")] == ["a 1.txt", "b 1.txt", "标本 1.txt"]
    assert [item.key for item in second.items("count")] == [item.key for item in second.result(0)]
    changed = line.client.diff(first.id, second.id).operations
    assert sorted(op.node for op in changed if op.iteration) == ["align", "count"]


@step
def index(ctx: Context, bam: File) -> File:
    return written(ctx, "out.bai", bam.read_text().upper())


@workflow
def indexing(pairs: list[Pair]) -> list[File]:
    return index.map(align.map(pairs))


def test_files_of_one_name_are_promoted_under_the_names_of_their_sources(line, tmp_path):
    pairs = [Pair(*(File(line.data / f"{s} {part}.txt") for part in (1, 2))) for s in "ab"]
    line.run(indexing, pairs=pairs).promote("result", tmp_path / "out")
    assert (tmp_path / "out/b 1.txt/out.bai").read_text() == "B 1B 2"


@workflow
def shouting(texts: list[File]) -> list[File]:
    return shout.map(texts)


def test_files_from_several_folders_are_promoted_into_folders_of_those_names(line, tmp_path):
    for name in ("liver", "lung"):
        File(line.data / "a 1.txt").copy_to(line.data / name / "reads")
    line.run(shouting, texts=sorted(line.data.glob("*/reads"))).promote("result", tmp_path / "out")
    assert sorted(path.parent.name for path in tmp_path.glob("out/*/reads")) == ["liver", "lung"]


@step(idempotent=False)
def send(row: dict) -> None:
    CALLS.append("send")


@step
def keyed(ctx: Context, row: dict) -> None:
    CALLS.append(ctx.idempotency_key)


def test_a_plain_call_gives_the_same_keys(line):
    assert [item.key for item in count.try_map([File(line.data / "a 1.txt")])] == ["a 1.txt"]
    assert [item.key for item in send.try_map([{"not JSON": object()}])] == [0]


@pytest.mark.parametrize("act", [send, keyed])
def test_no_effect_is_made_twice_when_the_list_changes(line, act):
    @workflow
    def sending(rows: list[dict]) -> None:
        act.map(rows)

    a, b = ({"file": File(line.data / f"{name} 1.txt")} for name in "ab")
    first = line.run(sending, rows=[b])
    line.fork(first, rows=[a, b])
    assert len(CALLS) == 1
    mixed = line.run(sending, rows=[b, {}])
    for run, rows in ((first, [a, b, {}]), (mixed, [b, a])):
        with pytest.raises(Refused, match="in conflict"):
            run.fork(inputs={"rows": rows})
