from chordal import StepError
from support.documents import guard, node
from support.simulated import outputs, ran, reads, repeat


def pay(x):
    if x == "bad":
        raise StepError("no such account", error_class="not_found")
    return {"receipt": f"r-{x}"}


def results(*children, over="['a', 'bad', 'c']", **options):
    parts = (
        repeat("each", "pay", outputs("receipt", "results"), over=over, **options),
        node("pay", reads(x="item"), outputs("receipt"), *children),
        node("end", reads(results="each.results"), type="sink"),
    )
    return ran(parts, script={"pay": pay}).outputs["results"]


def test_results_has_a_record_for_every_item_in_order():
    error = {"code": "CH-4001", "class": "not_found", "message": "no such account"}
    assert results(onItemFailure="continue", maxConcurrency=3) == [
        {"key": 0, "item": "a", "value": {"receipt": "r-a"}, "error": None},
        {"key": 1, "item": "bad", "value": None, "error": error},
        {"key": 2, "item": "c", "value": {"receipt": "r-c"}, "error": None},
    ]


def test_an_item_that_the_loop_never_reached_has_an_error():
    last = results(onItemFailure="break")[-1]
    assert (last["item"], last["value"], last["error"]["code"]) == ("c", None, "CH-4130")


def test_a_skipped_item_has_neither_value_nor_error():
    assert results(guard("item != 'bad'"))[1] == {"key": 1, "item": "bad", "value": None, "error": None}


def test_other_kinds_of_loop_have_results_too():
    assert [record["item"] for record in results(kind="times", count=2)] == [0, 1]
    assert [record["value"] for record in results(kind="until", while_="${true}")] == [{"receipt": "r-0"}]
    assert results(over="[]") == []


def test_a_large_value_is_whole_in_its_record():
    assert results(over=f"['{'x' * 9000}']")[0]["value"] == {"receipt": "r-" + "x" * 9000}


def test_a_body_keeps_its_own_output_named_results():
    parts = (
        repeat("each", "a", outputs("results"), over="[1]"),
        node("a", outputs("results")),
        node("end", reads(all="each.results"), type="sink"),
    )
    assert ran(parts, script={"a": lambda: {"results": 7}}).outputs == {"all": [7]}
