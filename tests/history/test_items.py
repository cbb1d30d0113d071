import csv
import io

import pytest

from chordal import Expr, NotFound, StepError, Workflow
from chordal.history.items import ItemRecord
from chordal.history.spreadsheet import write_csv
from chordal.testing import Ok
from chordal.testing.simulation import Simulation

NAMES = ["ann", "bad", "cy/2", "di"]


def pay(name):
    if name == "bad":
        raise StepError("no such account", error_class="not_found")
    return {"receipt": f"r-{name}"}


def payout(names=NAMES, script=pay, **options):
    flow = Workflow("payout")
    body = flow.task("pay", "pay", inputs={"name": Expr("item")}, outputs=["receipt"])
    names_in = flow.source("start", outputs={"names": "array"})["names"]
    flow.for_each("each", names_in, body, max_iterations=999, **{"key": Expr("item"), **options})
    return Simulation(flow, {"pay": script}, {"names": names})


def test_items_are_read_while_the_run_goes():
    simulation = payout(script=Ok({"receipt": "r"}, after=10))
    simulation.advance(15)
    items = simulation.run.items("pay")
    assert [(item.key, item.state, item.error) for item in items] == [
        ("ann", "SUCCEEDED", None),
        ("bad", "RUNNING", None),
        ("cy/2", "PENDING", None),
        ("di", "PENDING", None),
    ]
    simulation.finish()
    assert [item.value for item in items] == [{"receipt": "r"}] * 4


@pytest.mark.parametrize("ask", ["explain", "logs"])
def test_a_key_that_is_typed_with_its_slash_is_shown_as_it_is_written(ask):
    simulation = payout(["cy/2"])
    simulation.finish()
    with pytest.raises(NotFound, match=r"that is 'each\[=cy%2F2\]/pay'"):
        getattr(simulation.run, ask)("each[=cy/2]/pay")
    assert simulation.run.explain("each[=cy%2F2]/pay").state == "SUCCEEDED"


def test_every_item_that_was_not_done_says_why():
    simulation = payout()
    simulation.finish()
    failed = simulation.run.items("each", failed=True)
    assert [(item.item, item.error.code) for item in failed] == [
        ("bad", "CH-4001"),
        ("cy/2", "CH-4130"),
        ("di", "CH-4130"),
    ]
    assert (len(failed), failed[1].operation) == (3, "each[=cy%2F2]/pay")

    refused = payout(["ann", None])
    refused.finish()
    assert [(item.key, item.error.code) for item in refused.run.items("pay")] == [
        ("ann", "CH-4360"),
        (None, "CH-4360"),
    ]


def test_items_are_a_sequence():
    names = [f"n{number}" for number in range(140)]
    simulation = payout(names, key=None, max_concurrency=50)
    simulation.advance()
    items = simulation.run.items("pay")
    assert (len(items), items[-1].key) == (140, 139)
    for part in (slice(None), slice(125, 135), slice(None, None, -7), slice(5, 2), slice(3, 99, 10)):
        assert [item.item for item in items[part]] == names[part]


def test_a_name_that_is_no_loop_is_refused_at_once():
    with pytest.raises(NotFound, match=r"called 'pya'.*'pay'"):
        payout().run.items("pya")


def test_an_inner_loop_is_read_across_its_outer_items_or_within_one():
    flow = Workflow("nested")
    body = flow.task("pay", "pay", inputs={"name": Expr("name")}, outputs=["receipt"])
    inner = flow.for_each("inner", Expr("item.names"), body, max_iterations=9, var="name", index_var="at")
    teams = flow.source("start", outputs={"teams": "array"})["teams"]
    flow.for_each("outer", teams, inner, max_iterations=9, key="id")
    teams = [{"id": "x", "names": ["ann", "bo"]}, {"id": "y", "names": ["cy"]}]
    simulation = Simulation(flow, {"pay": pay}, {"teams": teams})
    simulation.finish()
    assert [item.item for item in simulation.run.items("pay")] == ["ann", "bo", "cy"]
    assert simulation.run.items("pay")[2].operation == "outer[=y]/inner[0]/pay"
    assert [item.item for item in simulation.run.items("outer[=y]/inner")] == ["cy"]


def exported(*records):
    write_csv(records, out := io.StringIO(newline=""))
    assert out.getvalue().startswith("\ufeffindex,key,state,")
    return list(csv.DictReader(io.StringIO(out.getvalue()[1:], newline="")))


@pytest.mark.parametrize("text", ["=1+1", "+49 30", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\uff1d1"])
def test_no_text_becomes_a_formula(text):
    error = {"code": text, "class": text, "message": text}
    (row,) = exported(ItemRecord(0, text, "FAILED", "", {text: text}, text, error))
    assert list(row.values()) == ["0", "'" + text, "FAILED", *["'" + text] * 5]
    assert f"item.{text}" in row


def test_each_field_has_a_column_and_keeps_its_text():
    name = 'Žofie, "Z"\r\n山田'
    first, second = exported(
        ItemRecord(0, 7, "PENDING", "", {"name": name, "amount": "-12.50"}, None, None),
        ItemRecord(1, 8, "SUCCEEDED", "", {"tags": [1], "amount": -3}, {"paid": True}, None),
    )
    assert (first["item.name"], first["item.amount"], first["item.tags"]) == (name, "-12.50", "")
    assert (second["item.amount"], second["item.tags"], second["value.paid"]) == ("-3", "[1]", "true")
