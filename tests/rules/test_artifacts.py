import pytest

from chordal.testing.simulation import Fail
from support.documents import document, edge, errors, node, tag
from support.simulated import chain, ran, reads, repeat, retry


def declared(uri, **others):
    artifacts = [tag("artifact", id=id, type="dataset", uri=uri) for id, uri in {"o": uri, **others}.items()]
    return tag("artifacts", *artifacts)


def writer(id, direction="out", ref="o"):
    return node(id, tag("artifactRef", ref=ref, direction=direction), impl="x")


def over(items, uri, direction="out", **options):
    start = node("s", tag("outputs", tag("output", name="rows")), type="source")
    loop = repeat("each", "a", over="s.rows", **options)
    return ran(start, loop, writer("a", direction), inputs={"rows": items}, before=declared(uri))


@pytest.mark.parametrize("item", ["..", ".", "", "a/b", "/etc", "a\\b", "a\nb", "a::b", None, ["a"]])
@pytest.mark.parametrize("uri", ["out/${item}/x.txt", "s3://bucket/${item}"])
def test_an_item_cannot_leave_its_place_in_an_address(item, uri):
    run = over([item], uri)
    assert (run.codes[0], run.called) == ("CH-4132", ["s"])


@pytest.mark.parametrize(("item", "uri"), [(".", "out/.${item}/x"), ("a?versionId=1", "s3://b/${item}")])
def test_an_item_cannot_combine_with_the_text_round_it(item, uri):
    assert over([item], uri).codes[0] == "CH-4132"


@pytest.mark.parametrize("uri", ["s3://${item}/x", "https://host${item}/x", "file://${item}", "${item}/../x"])
def test_an_expression_belongs_in_the_path_of_an_address(uri):
    assert errors(repeat("each", "a", over="[1]"), writer("a"), before=declared(uri)) == ["CH-2007"]


def test_an_address_is_checked_as_any_expression_is():
    assert errors(writer("a"), before=declared("${item}.txt")) == ["HX-3103"]
    assert errors(node("a", reads(x="artifact('o').uri")), before=declared("${item}")) == ["HX-3103"]


@pytest.mark.parametrize(("uri", "items"), [("x.txt", [1, 2]), ("${item}.txt", ["a", "a"])])
@pytest.mark.parametrize("width", [1, 2])
def test_two_iterations_never_write_to_one_address(uri, items, width):
    run = over(items, uri, maxConcurrency=width)
    assert (run.outcome, run.codes[0], "each[1]/a" in run.called) == ("failed", "CH-4131", False)


def test_two_nodes_never_write_to_one_address_however_it_is_spelt():
    run = ran(
        writer("a"), writer("b", ref="p"), chain("a b"), before=declared("/d/x y", p="file:///d/./x%20y")
    )
    assert (run.codes, run.called) == (["CH-4131"], ["a"])


def test_two_instances_of_a_subworkflow_never_write_to_one_address(tmp_path):
    (tmp_path / "child.hxml").write_bytes(document(writer("a"), before=declared("x.txt")))
    calls = [node(id, tag("subworkflow", href="child.hxml"), type="subworkflow") for id in "bc"]
    run = ran(calls, chain("b c"), folder=tmp_path)
    assert (run.codes[0], run.called) == ("CH-4131", ["b/a"])


def test_an_update_takes_its_turn():
    assert over([1, 2], "x.txt", "inout").outcome == "succeeded"
    assert over([1, 2], "x.txt", "inout", maxConcurrency=2).codes[0] == "CH-4131"


def test_a_folder_is_shared():
    assert over([1, 2], "out/", maxConcurrency=2).outcome == "succeeded"


def test_a_handler_a_compensator_and_a_retry_may_write_again(tmp_path):
    fails = {"script": {"a": Fail()}, "before": declared("x.txt")}
    assert ran(writer("a"), writer("b"), edge("a", "b", "error"), **fails).outcome == "succeeded"
    undone = writer("b"), writer("c"), node("a"), edge("b", "c", "compensation"), chain("b a")
    assert ran(undone, **fails).outcome == "compensated"
    child = writer("b"), writer("c", "inout"), node("a"), *chain("b c a")
    (tmp_path / "child.hxml").write_bytes(document(*child, before=declared("x.txt")))
    call = node("call", retry(2), tag("subworkflow", href="child.hxml"), type="subworkflow")
    assert ran(call, folder=tmp_path, script={"a": Fail()}).called[3:] == ["call#2/b", "call#2/c", "call#2/a"]
