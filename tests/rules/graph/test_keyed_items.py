import random
from collections import defaultdict

import pytest

from chordal import Expr, Refused, StepError, Workflow
from chordal.language.findings import InvalidDocument
from chordal.testing import Fail, Ok
from chordal.testing.simulation import Simulation
from chordal_shared.model import operation_id as ids
from support.documents import node
from support.simulated import Ran, begin, outputs, reads, repeat


def payout(body=None, **options):
    flow = Workflow("payout")
    start = flow.source("start", outputs={"rows": "array"})
    inputs = {"row": Expr("item"), "at": Expr("index")}
    pay = flow.task("pay", "pay", inputs=inputs, outputs=["receipt"], **body or {})
    each = flow.for_each("each", start["rows"], pay, max_iterations=5000, outputs=["results"], **options)
    flow.sink("end", inputs={"results": each["results"]})
    return flow


def pay(ctx, row, at):
    if isinstance(row, dict) and row.get("bad"):
        raise StepError("no such account", error_class="not_found")
    return {"receipt": ctx.idempotency_key}


def paid(rows, script=None, **options):
    return Ran(Simulation(payout(**options), {"pay": pay, **(script or {})}, {"rows": rows}))


def keys_sent(ran):
    return {record["key"]: record["value"]["receipt"] for record in ran.outputs["results"]}


ODD_KEYS = [
    "ann",
    "0",
    7,
    2.5,
    "a/b",
    "a%2Fb",
    "x]/pay",
    "[3]",
    "#2",
    "+1",
    "p:undo/",
    "Žofie 山田",
    "a\nb",
    "=1",
]
ODD_KEYS += ["long" * 100, "long" * 100 + "er"]


def test_an_idempotency_key_follows_its_item_whatever_its_key_is_made_of():
    rows = [{"Seller ID": key} for key in ODD_KEYS]
    forward, backward = (keys_sent(paid(order, key="Seller ID")) for order in (rows, rows[::-1]))
    assert list(forward) == ODD_KEYS
    assert forward == backward
    assert len(set(forward.values())) == len(rows)


@pytest.mark.parametrize("key", [key for key in ODD_KEYS if isinstance(key, str) and len(key) < 99])
def test_an_id_with_a_key_has_one_reading(key):
    inner = ids.iteration_prefix("each#2", ids.key_label(key)) + "inner"
    operation = ids.iteration_prefix(inner, 4) + "pay"
    assert ids.iteration_of(operation) == (key, 4)
    assert list(ids.ancestry_of(ids.stable_id(operation)))[:2] == ["each", ids.stable_id(inner)]
    assert ids.key_id(operation) == operation.replace("each#2", "each")
    assert not ids.is_in_compensator(operation)


@pytest.mark.parametrize(
    ("keys", "code", "words"),
    [
        (["a", "b", "a"], "CH-4361", "items 0 and 2, counting from 0, have the same key, 'a'"),
        ([3, "3"], "CH-4361", "'3'"),
        ([3, 3.0], "CH-4361", "3.0"),
        (["\u00e9", "e\u0301"], "CH-4361", "items 0 and 1"),
        (["a", None], "CH-4360", "the key 'id' of item 1 is missing"),
        (["a", " "], "CH-4360", "item 1 is blank"),
        ([True], "CH-4360", "boolean"),
        ([["a"]], "CH-4360", "array"),
    ],
)
def test_a_bad_key_is_refused_before_any_item_starts(keys, code, words):
    ran = paid([{"id": key} for key in keys], key="id")
    assert (ran.outcome, ran.codes, ran.inputs("pay")) == ("failed", [code], [])
    assert words in ran.result.errors[0]["message"]


def test_a_key_may_be_an_expression_or_a_path():
    rows = [{"a": {"b": 1}, "c": "x"}]
    assert list(keys_sent(paid(rows, key="a.b"))) == [1]
    assert list(keys_sent(paid(rows, key=Expr("${item.c}/${item.a.b}")))) == ["x/1"]
    assert list(keys_sent(paid(["ann"], key=Expr("item")))) == ["ann"]


def test_a_step_is_told_its_key_and_never_a_position_that_a_fork_could_change():
    ran = paid([{"id": "a/b"}, {"id": 7}], {"pay": lambda ctx: {"receipt": ctx.iteration}}, key="id")
    assert keys_sent(ran) == {"a/b": "a/b", 7: "7"}
    assert [inputs["at"] for inputs in ran.inputs("pay")] == [0, 1]


def test_ordering_by_a_field_that_no_item_has_is_refused():
    assert paid([{"account": 1}], ordered_by="acount").codes == ["CH-4363"]
    assert paid([{"account": None}], ordered_by="account").outcome == "succeeded"


@pytest.mark.parametrize("seed", range(6))
def test_items_of_one_value_keep_their_order_through_retries_and_failures(seed):
    rng = random.Random(seed)
    rows = [{"id": f"s{n}", "account": rng.randrange(6)} for n in range(30)]
    slow = [Ok({"receipt": "r"}, after=rng.randint(1, 9)) for _ in rows]
    answers = [[Fail("rate_limit", after=1)] * rng.choice([0, 0, 1, 3]) + [last] for last in slow]
    names = [f"each[={row['id']}]/pay" if seed % 2 else f"each[{n}]/pay" for n, row in enumerate(rows)]
    options = {"key": "id" if seed % 2 else None, "max_concurrency": 4, "max_failures": "100%"}
    ran = paid(
        rows, dict(zip(names, answers, strict=True)), body={"retry": 3}, ordered_by="account", **options
    )

    turns = defaultdict(list)
    for attempt in ran.attempts:
        if attempt.operation in names:
            turns[attempt.inputs["row"]["account"]].append(attempt.inputs["at"])
    assert all(indexes == sorted(indexes) for indexes in turns.values())
    assert [bool(record["error"]) for record in ran.outputs["results"]] == [len(a) > 3 for a in answers]
    assert ran.times("pay").count(0) == 4


def test_items_that_wait_their_turn_take_no_place_from_other_values():
    rows = [{"account": account} for account in "aaaaabbbbbccccc"]
    ran = paid(rows, {"pay": Ok({"receipt": "r"}, after=10)}, ordered_by="account", max_concurrency=3)
    assert ran.seconds == 50


@pytest.mark.parametrize(("most", "made"), [(0, 1), (2, 5), ("10%", 5), ("12.5%", 5), ("15%", 7)])
@pytest.mark.parametrize("ordered_by", [None, "account"])
def test_a_loop_stops_with_the_failure_that_passes_its_limit(most, made, ordered_by):
    rows = [{"account": 1, "bad": n % 2 == 0} for n in range(20)]
    ran = paid(rows, max_failures=most, ordered_by=ordered_by)
    assert (ran.outcome, ran.codes[-1], len(ran.inputs("pay"))) == ("failed", "CH-4362", made)
    assert f"max_failures is {most}" in ran.result.errors[-1]["message"]


def test_within_its_limit_a_loop_succeeds_even_if_no_item_does():
    for most in (2, "100%"):
        assert paid([{"bad": True}] * 2, max_failures=most).outcome == "succeeded"


def test_a_cancellation_reaches_every_sequence():
    rows = [{"id": n, "account": n % 3} for n in range(12)]
    flow = payout(key="id", ordered_by="account", max_concurrency=2)
    simulation = Simulation(flow, {"pay": Ok({"receipt": "r"}, after=10)}, {"rows": rows})
    simulation.advance(25)
    simulation.run.cancel()
    ran = Ran(simulation)
    assert ran.outcome == "cancelled"
    assert sorted(inputs["at"] for inputs in ran.inputs("pay")) == [0, 1, 3, 4, 6, 7]


def extension(content):
    return f'<extension namespace="urn:chordal:1" xmlns:c="urn:chordal:1">{content}</extension>'


def from_xml(content, **loop):
    each = repeat("each", "pay", outputs("results"), over="['a', 'b']", **loop)
    each = each.replace("</node>", extension(content) + "</node>")
    return begin(each, node("pay", reads(x="item")), node("end", reads(all="each.results"), type="sink"))


def test_a_document_gives_keys_in_the_extension():
    ran = Ran(
        from_xml(
            '<c:items key="${item}" orderedBy="${len(item)}" maxFailures="1"/>', onItemFailure="continue"
        )
    )
    assert ran.called[:2] == ["each[=a]/pay", "each[=b]/pay"]


@pytest.mark.parametrize(
    ("content", "loop", "code"),
    [
        ('<c:items key="${1}"/>', {}, "CH-2150"),
        ('<c:items key=""/>', {}, "CH-2150"),
        ('<c:items key="${item + pay.x}"/>', {}, "HX-3103"),
        ('<c:items maxFailures="1"/>', {}, "CH-2151"),
        ('<c:items maxFailures="101%"/>', {"onItemFailure": "continue"}, "CH-2010"),
        ('<c:items key="id"/><c:queue name="q"/>', {}, "CH-2010"),
        ('<c:items key="id"/>', {"kind": "times", "count": 2}, "CH-2010"),
    ],
)
def test_a_mistake_in_the_extension_is_refused(content, loop, code):
    with pytest.raises(InvalidDocument, match=code):
        from_xml(content, **loop)


def test_the_builder_refuses_what_cannot_name_a_field():
    with pytest.raises(Refused, match="key must be the name of a field"):
        payout(key=lambda row: row.id)
    with pytest.raises(Refused, match="has no option 'key'"):
        Workflow("w").repeat("each", 2, "pay", key="id")
