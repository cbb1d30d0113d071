import pytest

from chordal.language.planning.planner import plan_document
from support.documents import config, data, document, edge, gives, guard, node, ours, tag, takes

FIRST, SECOND = tag("case", when="${a.v > 1}", to="b"), tag("case", when="${a.v > 2}", to="c")
UNDO_1, UNDO_2 = edge("b", "u1", "compensation"), edge("b", "u2", "compensation")
LATER = node("u1"), node("u2")
PARTS = (
    node("a", gives(type="number"), config(x="1", y="2"), tag("timeout", duration="PT60S"), impl="one"),
    node("b", takes(), guard("artifact('r').uri != ''"), ours('<c:queue name="q"/>'), impl="two"),
    node("c", takes(value="a b"), tag("retry", maxAttempts=2)),
    node("d", tag("cases", FIRST, SECOND), type="decision"),
    *(*LATER, data("a", "b"), UNDO_1, UNDO_2),
)
ARTIFACTS = tag("artifacts", tag("artifact", id="r", type="config", uri="rates.json"))
SOURCE = document(*PARTS, before=ARTIFACTS).decode()


def changed(old, new):
    assert old in SOURCE
    return plan_document(SOURCE.replace(old, new, 1).encode()).plan


ORIGINAL = plan_document(SOURCE.encode()).plan


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("<nodes>", "<nodes>\r\n <!-- note -->"),
        ("<artifacts>", "<metadata><title>T</title></metadata><artifacts>"),
        ('id="a" type="task"', "type='task' name='A' idempotent='1' id='a'"),
        ("<outputs>", "<description>words</description><outputs>"),
        ("></output>", "><description>words</description></output>"),
        ("PT60S", "PT1M"),
        ("${a.v &gt; 1}", "${ (a.v>1) }"),
        (".uri != ''", ".uri!=''"),
        ('<edge from="a"', '<edge id="e" from="a"'),
        ("\n".join(LATER), "\n".join(LATER[::-1])),
        (config(x="1", y="2"), config(y="2", x="1")),
        ("</edges>", '</edges><extension namespace="urn:v"><v xmlns="urn:v"/></extension>'),
    ],
)
def test_how_a_document_is_written_does_not_count(old, new):
    assert changed(old, new).graph_fingerprint == ORIGINAL.graph_fingerprint


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (FIRST + SECOND, SECOND + FIRST),
        (f"{UNDO_1}\n{UNDO_2}", f"{UNDO_2}\n{UNDO_1}"),
        ('impl="one"', 'impl="uno"'),
        ('impl="one"', 'impl="one" idempotent="false"'),
        ('value="2"', 'value="3"'),
        ('value="a b"', 'value="a  b"'),
        ("!= ''", "!= ' '"),
        ("&gt; 1", "&gt;= 1"),
        ('type="number"', 'type="integer"'),
        ("PT60S", "PT61S"),
        ('maxAttempts="2"', 'maxAttempts="2" jitter="false"'),
        ('toPort="x"', 'toPort="x" condition="${true}"'),
        ('name="q"', 'name="r"'),
        ("rates.json", "fees.json"),
        ("<artifacts>", '<security principal="p"/><artifacts>'),
        ('id="w"', 'id="w" entry="a"'),
    ],
)
def test_what_a_document_means_counts(old, new):
    plan = changed(old, new)
    assert plan.graph_fingerprint != ORIGINAL.graph_fingerprint and plan.fingerprint != ORIGINAL.fingerprint


def test_only_a_relative_artifact_ties_the_plan_to_where_the_file_lies():
    here, there = (
        plan_document(SOURCE.encode(), location=f"/{name}/w.hxml").plan for name in ("here", "there")
    )
    assert here.graphs[0].artifacts["r"].uri == "/here/rates.json"
    assert here.graph_fingerprint == there.graph_fingerprint and here.fingerprint != there.fingerprint
    fixed = SOURCE.replace("rates.json", "s3://bucket/rates.json").encode()
    assert plan_document(fixed, location="/here/w.hxml").plan == plan_document(fixed).plan


def test_the_description_of_an_output_counts_when_a_model_reads_it():
    def described(text):
        outputs = tag("outputs", tag("output", tag("description", text), name="label"))
        asking = node("a", outputs, tag("resourceRef", ref="m"), type="inference")
        source = document(asking, before=tag("resources", tag("resource", id="m", type="model")))
        return plan_document(source).plan.graph_fingerprint

    assert described("the  topic") == described("the topic") != described("the mood")
