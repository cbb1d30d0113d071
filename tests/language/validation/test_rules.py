import pytest

from support.documents import (
    config,
    data,
    decision,
    document,
    edge,
    errors,
    findings,
    gives,
    guard,
    loop,
    node,
    ours,
    tag,
    takes,
    warnings,
)

A, B, C = node("a", gives()), node("b", gives()), node("c", gives())
RETRY = tag("retry", maxAttempts=2)
RETRY_ON_TIMEOUT = tag("timeout", duration="PT1S", onTimeout="retry")
UNDO = node("undo"), edge("a", "undo", "compensation")


def reading(id, other):
    return node(id, gives(), guard(f"{other}.v"))


ERRORS = {
    "a case that points back": ([A, decision("d", "a", "b"), B, edge("a", "d")], "HX-3003"),
    "a loop that is its own body": ([A, loop("l", "l")], "HX-3003"),
    "two loops that repeat each other": ([A, loop("l", "m"), loop("m", "l")], "HX-3003"),
    "a body fed from after its loop": (
        [A, loop("l", "x"), node("x", takes()), B, edge("a", "l"), edge("l", "b"), data("b", "x")],
        "HX-3003",
    ),
    "a decision as a body": ([A, B, loop("l", "d"), decision("d", "a", "b")], "CH-2005"),
    "a case that starts a body": ([A, B, loop("l", "a"), decision("d", "a", "b")], "HX-3004"),
    "a dangling body": ([loop("l", "nobody")], "HX-2001"),
    "a dangling otherwise": ([A, decision("d", "a", "nobody")], "HX-2001"),
    "a dangling compensates": ([A, node("b", compensates="nobody")], "HX-2004"),
    "data into a compensator": (
        [A, node("u", takes()), edge("a", "u", "compensation"), data("a", "u")],
        "HX-2005",
    ),
    "a quorum that counts an error edge": (
        [A, B, node("j", joinPolicy="quorum", quorum=2), edge("a", "j"), edge("b", "j", "error")],
        "HX-2402",
    ),
    "a while that reads the index": ([A, loop("l", "a", kind="while", while_="${index < 2}")], "HX-3102"),
    "a variable on an edge out of a body": (
        [A, B, loop("l", "a"), edge("a", "b", condition="${index > 0}")],
        "HX-3102",
    ),
    "one name for both variables": ([A, loop("l", "a", var="index")], "CH-2004"),
    "a node that reads itself": ([reading("a", "a")], "HX-3104"),
    "a node that reads its handler": ([reading("a", "b"), B, edge("a", "b", "error")], "HX-3104"),
    "a mutual wait": ([reading("a", "b"), reading("b", "a")], "HX-3104"),
    "a wait that its own reader holds up": (
        [node("w", gives(), tag("wait", until="${a.v}"), type="wait"), reading("a", "w")],
        "HX-3104",
    ),
    "a loop over its own body": ([A, loop("l", "a", kind="forEach", over="${a.v}")], "HX-3104"),
    "a body that reads past its loop": ([reading("a", "b"), B, loop("l", "a"), edge("l", "b")], "HX-3104"),
    "a body read before its loop": ([reading("a", "b"), B, loop("l", "b"), edge("a", "l")], "HX-3104"),
    "a condition that reads its target": ([A, B, edge("a", "b", condition="${b.v}")], "HX-3104"),
    "a retry on a transform that is not idempotent": (
        [node("a", RETRY, type="transform", idempotent="0")],
        "HX-3301",
    ),
    "weeks": ([node("a", tag("timeout", duration="P1W"))], "HX-1001"),
    "a retry delay in years": ([node("a", tag("retry", maxAttempts=2, maxDelay="P1Y"))], "HX-3401"),
    "a wait in months": ([node("a", tag("wait", duration="P1M"), type="wait")], "HX-3401"),
    "an unknown join policy": ([node("a", joinPolicy="most")], "HX-1003"),
    "a foreign attribute": ([node("a", **{"xmlns:v": "urn:v", "v:hint": "1"})], "HX-1001"),
    "stray text": ([node("a", "words")], "HX-1001"),
    "two guards": ([node("a", guard("true"), guard("true"))], "HX-1001"),
    "a core element in an extension": ([node("a", tag("extension", RETRY, namespace="urn:v"))], "HX-1001"),
    "caching an effect": ([node("a", ours("<c:cache/>"), impl="x", idempotent="false")], "CH-2011"),
    **{
        f"our extension with {content}": ([node("a", ours(content), impl="x")], "CH-2010")
        for content in (
            '<c:queue name="a b"/>',
            '<c:queue name="_a"/>',
            '<c:queu name="a"/>',
            '<queue name="a"/>',
            '<c:queue name="a"/><c:queue name="b"/>',
            '<c:priority level="urgent"/>',
            '<c:limit name="a"/>',
            '<c:limit name="a" concurrency="0"/>',
            '<c:limit name="a" rate="1" per="PT0S"/>',
            '<c:cache ttl="PT1S"/>',
            "<c:effects><c:disk/></c:effects>",
        )
    },
    "our extension on a barrier": ([node("a", ours('<c:queue name="a"/>'), type="barrier")], "CH-2010"),
    "a later version of our extension": ([node("a", tag("extension", namespace="urn:chordal:2"))], "CH-2010"),
    "one limit with two sizes": (
        [node(f"n{size}", ours(f'<c:limit name="a" concurrency="{size}"/>'), impl="x") for size in (1, 2)],
        "CH-2010",
    ),
}
WARNINGS = {
    "ids that differ by case": ([A, node("A")], "CH-2101"),
    "an impl on a barrier": ([node("a", type="barrier", impl="x")], "CH-2102"),
    "a retry on a barrier": ([node("a", RETRY, type="barrier")], "CH-2102"),
    "ports on a control edge": ([A, B, edge("a", "b", fromPort="v")], "CH-2102"),
    "a loop output that the body lacks": ([A, loop("l", "a", gives("total"))], "CH-2103"),
    "onTimeout=retry with no retry": ([node("a", RETRY_ON_TIMEOUT)], "CH-2104"),
    "onTimeout=retry on an effect": ([node("a", RETRY_ON_TIMEOUT, idempotent="false")], "CH-2104"),
    "a retry on a loop of effects": ([node("a", idempotent="false"), loop("l", "a", RETRY)], "CH-2104"),
    "a control edge beside a data edge": ([A, node("b", takes()), data("a", "b"), edge("a", "b")], "CH-2107"),
    "a required input with only a default": ([node("a", takes(default="1"))], "CH-2108"),
    "an error edge that points back": (
        [A, B, C, edge("a", "b"), edge("b", "c"), edge("c", "b", "error")],
        "CH-2109",
    ),
    "an edge out of a compensator": ([A, B, *UNDO, edge("undo", "b")], "CH-2111"),
    "a dependency into a compensator": ([A, B, *UNDO, edge("b", "undo", "dependency")], "CH-2111"),
    "a plain edge out of a decision": ([A, B, C, decision("d", "a", "b"), edge("d", "c")], "CH-2112"),
    "a missing config name": ([node("a", guard("config.on ?? true"))], "CH-2115"),
    "a guarded producer": (
        [node("a", gives(), guard("true")), node("b", takes()), data("a", "b")],
        "HX-4101",
    ),
    "no otherwise": (
        [A, node("d", tag("cases", tag("case", when="${true}", to="a")), type="decision")],
        "HX-4103",
    ),
    "a loop over text": ([A, loop("l", "a", kind="forEach", over="[1, 2]")], "HX-4106"),
    "a value under a secret's name": ([node("a", config(password="correct-horse"))], "HX-3501"),
    "a password in a URL": ([node("a", config(url="postgres://me:" + "hunter2@db/x"))], "HX-3501"),
}


@pytest.mark.parametrize("name", ERRORS)
def test_one_mistake_gives_one_error(name):
    parts, code = ERRORS[name]
    assert [found for found in errors(*parts) if found != "HX-3001"] == [code]


@pytest.mark.parametrize("name", WARNINGS)
def test_a_doubtful_construct_is_valid_with_a_warning(name):
    parts, code = WARNINGS[name]
    assert warnings(*parts) == [code]


def test_the_entry_must_be_a_node_that_can_start():
    assert errors(A, entry="z") == ["HX-2001", "HX-3001"]
    assert errors(A, loop("l", "a"), entry="a") == ["HX-3004"]
    assert errors(A, *UNDO, entry="undo") == ["HX-2005"]


def test_compensates_alone_starts_and_undoes_nothing():
    assert sorted(warnings(A, node("undo", compensates="a"))) == ["CH-2113", "HX-3005"]


def test_reading_an_artifact_classified_above_the_node_gets_a_warning():
    artifacts = tag("artifacts", tag("artifact", id="x", type="dataset", classification="restricted"))
    reader = node("a", tag("artifactRef", ref="x"))
    assert warnings(reader, before=artifacts) == ["CH-2106"]
    assert warnings(reader, before=tag("security", classification="restricted") + artifacts) == []


@pytest.mark.parametrize(
    ("given", "wanted", "compatible"),
    [
        ("integer", "number", True),
        ("number", "integer", False),
        ("string", "json", True),
        ("json", "string", False),
        ("array<integer>", "array< number >", True),
        ("map<string, array<integer>>", "map<string,json>", True),
        ("array<array<integer>>", "array<number>", False),
        ("array<string>", "string", False),
    ],
)
def test_port_types_are_compatible_only_as_documented(given, wanted, compatible):
    found = errors(node("a", gives(type=given)), node("b", takes(type=wanted)), data("a", "b"))
    assert found == ([] if compatible else ["HX-3201"])


SECRETS = [
    "sk-" + "Ab1" * 12,
    "ghp" + "_" + "x" * 36,
    "AKIA" + "Q7" * 8,
    "-----BEGIN RSA " + "PRIVATE KEY-----" + "Ab1" * 12,
]


@pytest.mark.parametrize("secret", SECRETS, ids=range(len(SECRETS)))
def test_a_credential_is_refused_wherever_it_is_and_never_shown(secret):
    for part in (
        config(key=secret),
        takes(value=f"Bearer {secret}"),
        takes(default=secret, type="integer"),
        takes(value=f"${{'{secret}' +}}"),
    ):
        found = findings(document(node("a", part)))
        assert ("HX-3501", "error") in [(each.code, each.severity) for each in found]
        assert secret[-12:] not in repr(found)


@pytest.mark.parametrize(
    "text", ["sk-SK", "sk-learn-pipeline-version-2", "hf_dataset_cache_2027_january", "sha256:" + "9f2c" * 16]
)
def test_ordinary_text_is_not_taken_for_a_credential(text):
    assert warnings(node("a", config(setting=text))) == []
