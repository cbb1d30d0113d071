import operator
import random
from datetime import date
from types import SimpleNamespace

import pytest

from chordal import Expr, Refused, Workflow
from chordal.language.expressions.evaluation import evaluate
from chordal.language.planning.planner import plan_document
from chordal.testing.simulation import Ok, simulate

GIVEN = {
    "n": -7,
    "m": 2,
    "ok": True,
    "no": False,
    "name": "Ann",
    "row": {"id": {"x": 1}},
    "rows": [1],
    "nil": None,
}


def value_of(build):
    """What an input gets from `build(outputs)`, where the outputs have the values in GIVEN."""
    flow = Workflow("w")
    a = flow.task("a", "x", outputs=list(GIVEN))
    flow.task("b", "x", inputs={"x": build(SimpleNamespace(**{name: a[name] for name in GIVEN}))})
    planned = plan_document(flow.to_bytes())
    assert planned.warnings == ()
    scope = SimpleNamespace(output=lambda node, port: GIVEN[port])
    return evaluate(planned.plan.graphs[0].nodes["b"].inputs[0].value, scope)


@pytest.mark.parametrize("answer", [True, False])
@pytest.mark.parametrize(
    "test",
    [lambda ok: ok != False, lambda ok: ok == True, lambda ok: ~~ok, lambda ok: ok & ok, lambda ok: f"{ok}"],  # noqa: E712
)
def test_a_payment_is_made_only_if_it_was_approved(test, answer):
    flow = Workflow("w")
    ask = flow.human("ask", outputs={"approved": "boolean"})
    flow.task("pay", "x", after=ask, when=test(ask["approved"]))
    assert simulate(flow, {"ask": Ok({"approved": answer})}).nodes["pay"] == (
        "SUCCEEDED" if answer else "SKIPPED"
    )


def test_operators_give_what_python_gives():
    rng = random.Random(1)

    def number(depth):
        if not depth:
            leaf = rng.choice(["n", "m", 3, -2])
            return lambda a: getattr(a, leaf) if isinstance(leaf, str) else a.m * 0 + leaf
        left, right, constant = number(depth - 1), number(depth - 1), rng.choice([-3, 4])
        apply = rng.choice([operator.add, operator.sub, operator.mul])
        return rng.choice(
            [
                lambda a: apply(left(a), right(a)),
                lambda a: apply(constant, left(a)),
                lambda a: left(a) % constant,
                lambda a: -abs(left(a)) / 4,
            ]
        )

    def truth(depth):
        if not depth:
            left, right = number(2), number(1)
            compare = rng.choice([operator.lt, operator.le, operator.eq, operator.ne, operator.ge])
            return lambda a: compare(left(a), right(a))
        left, right = truth(depth - 1), truth(depth - 1)
        apply = rng.choice([operator.and_, operator.or_, operator.eq])
        negate = rng.random() < 0.5
        return lambda a: apply(_not(left(a)) if negate else left(a), right(a))

    for build in [make(depth) for make in (number, truth) for depth in (1, 2, 3) for _ in range(15)]:
        assert value_of(build) == build(SimpleNamespace(**GIVEN))


def _not(value):
    return not value if isinstance(value, bool) else ~value


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda a: a.name == "Ann", True),
        (lambda a: a.name + " it's ${x} \\ }", "Ann it's ${x} \\ }"),
        (lambda a: a.nil == None, True),  # noqa: E711
        (lambda a: a.name > date(2027, 1, 2), True),
        (lambda a: a.row["id"]["x"], 1),
        (lambda a: a.name.is_in(("Bo", "Ann")), True),
        (lambda a: a.m.is_in([a.n]), False),
        (lambda a: a.rows.contains(1) & (a.rows.length() == 1), True),
        (lambda a: a.nil.or_else(3) > 2, True),
        (lambda a: a.ok & "a.no or a.m > 5", False),
        (lambda a: Expr("${a.m + 1}") * 2, 6),
        (lambda a: [f"{a.name}"][0], "Ann"),
        (lambda a: f"{a.m}", "2"),
        (lambda a: f"Dear {a.name}, you owe ${a.m + 1} {{sic}}", "Dear Ann, you owe $3 {sic}"),
        (lambda a: "Dear " + str(a.name), "Dear Ann"),
        (lambda a: Expr(f"{a.row}.id.x + {a.m - 1} * 2"), 3),
        (lambda a: Expr(f"${{{a.m} + 1}} for {a.name} $${{x}}"), "3 for Ann ${x}"),
    ],
)
def test_a_stand_in_is_read_when_the_workflow_runs(build, expected):
    assert value_of(build) == expected


def test_a_long_conjunction_is_not_nested():
    def build(a):
        test = a.ok
        for _ in range(200):
            test &= a.ok
        return test

    assert value_of(build) is True


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda a: not a.ok, "cannot be true or false"),
        (lambda a: a.ok and a.no, "cannot be true or false"),
        (lambda a: 0 < a.n < 9, r"\(0 < x\) & \(x < 9\)"),
        (lambda a: a.name in ["Ann"], "is_in"),
        (lambda a: "A" in a.name, "contains"),
        (lambda a: max(a.n, 0), "cannot be true or false"),
        (lambda a: len(a.rows), "length"),
        (lambda a: [*a.rows], "for_each"),
        (lambda a: a.rows[0], "plain name"),
        (lambda a: a.n > 1 & a.ok, "needs a condition, not 1"),
        (lambda a: (a.nil is None) | a.ok, "not False"),
        (lambda a: a.ok & (a.name in {"Ann"}), "not False"),
        (lambda a: a.n == {"a": 1}, "cannot hold"),
        (lambda a: a.n < float("inf"), "cannot hold"),
        (lambda a: a.name == f"{a.name}!", "join strings with"),
        (lambda a: Expr(f"'{a.name}' == 'Ann'"), "the quotes"),
        (lambda a: Expr("Dear ${a.name}") == "x", "mixed text"),
        (lambda a: f"{a.n:.2f}", "cannot be formatted"),
        (lambda a: f"${{{a.n}}}", "wrap it in Expr"),
        (lambda a: f"{a.name}"[:3], "changed after it was formatted"),
        (lambda a: (a.n > 0) & a.n == False, "reads & and . before =="),  # noqa: E712
        (lambda a: a.n != a.n | (a.n > 0), "reads & and . before !="),
        (lambda a: {"text": f"Dear {a.name}"}, "only fixed text"),
    ],
)
def test_what_python_would_work_out_too_soon_is_refused(build, words):
    with pytest.raises(Refused, match=words):
        value_of(build)


def test_comparisons_stay_apart_as_a_decisions_cases():
    flow = Workflow("w")
    n = flow.source("start", outputs={"n": "integer"})["n"]
    flow.decision(
        "route", {n == each: flow.task(f"is{each}", "x") for each in (1, 2)}, flow.task("other", "x")
    )
    assert [name for name, state in simulate(flow, inputs={"n": 2}).nodes.items() if state == "PENDING"] == [
        "is1",
        "other",
    ]
