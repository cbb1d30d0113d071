import random

import msgspec
import pytest

from chordal.language.expressions.evaluation import evaluate, holds
from chordal.language.findings import InvalidDocument
from chordal.language.planning.planner import plan_document
from chordal_shared.errors import Fault
from chordal_shared.model.plan import Expression
from support.documents import config, document, edge, errors, gives, guard, loop, node, tag, takes, warnings

DECLARATIONS = tag(
    "resources",
    tag(
        "resource",
        tag("property", name="region", value="eu"),
        tag("property", name="type", value="shadowed"),
        tag("credential", ref="BANK_KEY"),
        id="bank",
        type="service",
    ),
) + tag("artifacts", tag("artifact", id="rates", type="config", digest="sha256:00"))


class Values:
    def __init__(self, value):
        self.value = value

    def output(self, node, port):
        return self.value if (node, port) == ("a", "v") else f"{node}/{port}"

    def variable(self, name):
        return {"item": {"id": 7, "content-type": "csv"}, "index": 3}[name]


def compiled(text, **port):
    settings = config(n="5", on="true", version="1.10", zip="007", **{"a.b": "dotted"})
    source = document(
        node("a", gives()),
        node("x.y-z", gives("p.q")),
        loop("each", "b"),
        node("b", takes(value=text, **port), settings),
        before=DECLARATIONS,
    )
    expression = plan_document(source).plan.graphs[0].nodes["b"].inputs[0].value
    return msgspec.json.decode(msgspec.json.encode(expression), type=Expression)


def value_of(text, given=None, **port):
    return evaluate(compiled(text, **port), Values(given))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 + 2 * 3 - 4", 3),
        ("(1 + 2) * 3", 9),
        ("10 - 3 - 2", 5),
        ("7 / 2", 3.5),
        ("8 / 2 / 2", 2),
        ("-7 % 3", -1),
        ("7 % -3", 1),
        ("9007199254740993 + 2", 9007199254740995),
        ("18014398509481986 / 2", 9007199254740993),
        ("[round(2.5), round(-2.5), round(0.49999999999999994)]", [3, -3, 0]),
        ("'a' + \"b\"", "ab"),
        (r"'it\'s \n }'", "it's n }"),
        ("'1' == 1", False),
        ("1 == 1.0", True),
        ("true == 1", False),
        ("[true] != [1]", True),
        ("1 in [true]", False),
        ("null == null", True),
        ("'a' < 'b'", True),
        ("'b' in 'abc' && 'id' in item", True),
        ("true or true and false", True),
        ("!true || not false", True),
        ("false and 1 / 0 > 1", False),
        ("true or null", True),
        ("0 ?? 1 / 0", 0),
        ("a.v ?? null ?? 4", 4),
        ("2 ?? 1 > 9", 2),
        ("a.v == null", True),
        ("a.v.deep.er", None),
        ("[len('é'), len([1, 2]), len(item), empty(''), has(item, 'no')]", [1, 2, 2, True, False]),
        ("[lower('A'), upper('a'), abs(-2), min(1, 2), max(1, 2)]", ["a", "A", 2, 1, 2]),
        ("contains('abc', 'b') and contains([1], 1)", True),
        ("item.id - index", 4),
        ("item.content-type", "csv"),
        ("x.y-z.p.q", "x.y-z/p.q"),
        ("[config.n, config.on, config.zip, config.a.b]", [5, True, "007", "dotted"]),
        ("config.limit ?? 100", 100),
        ("artifact('rates').digest", "sha256:00"),
        ("resource('bank')", {"region": "eu", "type": "service", "id": "bank"}),
        ("resource('ba' + 'nk').region", "eu"),
        (" + ".join(["1"] * 5000), 5000),
        ("(" * 64 + "1" + ")" * 64, 1),
        ("(" * 63 + "1" + " * 1 + 0 ?? 2)" * 63, 1),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_expression_has_its_value(text, expected):
    assert repr(value_of(f"${{{text}}}")) == repr(expected)


@pytest.mark.parametrize(
    "text",
    [
        *("'1' < 1", "null > 1", "true < 2", "[1] < [2]", "a.v + 1", "'a' + 1", "true + 1", "-'a'"),
        *("1 / 0", "1 % 0.0", "1 and true", "false or null", "not 1", "not 1 == 2", "1 in '1'", "1 in 2"),
        *("len(null)", "empty(null)", "lower(5)", "has([1], 0)", "min('a', 'b')", "round(true)"),
        *("contains(item, 'id')", "artifact(item.content-type)", "1.5" + f" * {'9' * 200}" * 2),
    ],
    ids=lambda text: text[:30],
)
def test_a_value_of_the_wrong_kind_is_never_coerced(text):
    with pytest.raises(Fault, match="HX-4106"):
        value_of(f"${{{text}}}")


def test_mixed_text_is_a_string_and_a_lone_expression_keeps_its_type():
    assert value_of("${a.v}", [1]) == [1]
    assert value_of("$${x} ${a.v}/${1.0}/${true}/${'}'}", [1]) == "${x} [1]/1/true/}"
    with pytest.raises(Fault, match="HX-4106"):
        value_of("n=${a.v}")


def test_config_keeps_its_spelling_wherever_text_is_wanted():
    assert value_of("${config.version}") == 1.1
    assert value_of("${config.version}", type="string") == "1.10"
    assert value_of("${config.version ?? config.n}", type="string") == "1.10"
    assert value_of("v${config.version}") == "v1.10"


@pytest.mark.parametrize(
    ("type", "text", "expected"),
    [
        ("string", "5", "5"),
        ("integer", "5", 5),
        ("number", "0.5", 0.5),
        ("boolean", "false", False),
        ("array<integer>", "[1, 2]", [1, 2]),
        ("json", '{"a": null}', {"a": None}),
        ("binary", "aGk=", "aGk="),
        ("date", "2027-01-02", "2027-01-02"),
    ],
)
def test_a_literal_is_read_by_its_ports_type(type, text, expected):
    assert repr(value_of(text, type=type)) == repr(expected)


def test_an_untyped_literal_stays_text_and_a_mistyped_one_is_refused():
    assert value_of("5") == "5"
    assert errors(node("a", takes(type="integer", value="1.5"))) == ["CH-2006"]
    assert errors(node("a", takes(type="date", required="false", default="${a.v}"))) == ["CH-2006"]


@pytest.mark.parametrize("given", [None, 1, "true", []])
def test_a_condition_must_be_a_boolean(given):
    with pytest.raises(Fault, match="HX-4107"):
        holds(compiled("${a.v}"), Values(given))
    assert holds(compiled("${a.v}"), Values(False)) is False


@pytest.mark.parametrize(
    ("text", "code"),
    [
        *[(text, "HX-3101") for text in ("", "1 +", "1 2", "(1", "[1,]", "1 < 2 < 3", "1e3", "a.v[0]", "'x")],
        *[(text, "HX-3101") for text in ("len(1, 2)", "1 = 1", "a.v.", "in", "²", "(" * 65 + "1" + ")" * 65)],
        *[(text, "HX-3103") for text in ("a", "a.w", "z.v", "a.v-1", "a.v.n-1", "artifact('no')")],
        ("-" * 100_000 + "1", "HX-3101"),
        ("eval('1')", "HX-3105"),
    ],
    ids=lambda text: text[:20],
)
def test_a_faulty_expression_is_refused_before_the_run(text, code):
    assert errors(node("a", gives()), node("b", guard(text)), edge("a", "b")) == [code]


@pytest.mark.parametrize("text", ["true", "${true} ", "${true} or ${false}"])
def test_a_condition_is_one_expression_with_at_most_spaces_round_it(text):
    assert errors(node("a", tag("guard", when=text))) == ([] if text == "${true} " else ["HX-3101"])


def test_a_name_with_two_readings_is_refused():
    assert errors(node("a", gives("b.c")), node("a.b", gives("c")), node("z", guard("a.b.c"))) == ["HX-3103"]


def test_a_variable_shadows_config_which_shadows_a_node():
    nodes = node("config", gives("n")), node("b", takes(value="${config.n}"), config(n="5"))
    for variable, tree in (("item", ["const", 5]), ("config", ["key", ["var", "config"], "n"])):
        plan = plan_document(document(*nodes, loop("each", "b", var=variable))).plan
        assert plan.graphs[0].nodes["b"].inputs[0].value.tree == tree


@pytest.mark.parametrize(
    ("text", "warned"),
    [
        ("null ?? 1 > 9", True),
        ("1 > 9 ?? true", True),
        ("not true == false", True),
        ("(null ?? 1) > 9", False),
        ("null ?? (1 > 9)", False),
        ("not (1 == 2) and 1 < 2", False),
    ],
)
def test_a_comparison_that_needs_brackets_gets_a_warning(text, warned):
    assert warnings(node("a", guard(text))) == ["CH-2114"] * warned


def test_random_token_strings_are_refused_or_evaluated_and_never_crash():
    tokens = "1 2.5 'a' null true a.v item ( ) [ ] , + - * / % == < in and or not ?? len( min( .k } ' ${"
    chance = random.Random(1)
    outcomes = set()
    for _ in range(1500):
        try:
            value_of("${" + " ".join(chance.choices(tokens.split(), k=chance.randint(1, 5))) + "}", 0)
            outcomes.add("value")
        except (InvalidDocument, Fault) as error:
            outcomes.add(type(error).__name__)
    assert outcomes == {"value", "InvalidDocument", "Fault"}
