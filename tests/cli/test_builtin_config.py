import pytest

from chordal import Refused, Workflow
from chordal.engine.admission import check_steps
from chordal.language.planning.outline import outline
from chordal.language.planning.planner import plan_document
from chordal_shared.steps.registry import Registry
from support.cli import chordal
from support.shop import saved


def calling(impl, config, **options):
    flow = Workflow("builtin")
    flow.task("call", f"chordal.{impl}", config=config, inputs={"word": "hello"}, **options)
    return flow


def outlined(flow):
    return outline(plan_document(flow.to_bytes()).plan, Registry(allow=["*"]))


@pytest.mark.parametrize(
    ("impl", "config", "named"),
    [
        ("http", {"method": "POTS"}, "POTS"),
        ("http", {"methd": "POST"}, "methd"),
        ("file", {}, "path"),
        ("s3", {"kee": "a"}, "kee"),
        ("smtp", {"timeout": "soon"}, "soon"),
        ("postgres", {}, "sql"),
        ("shell", {}, "command"),
        ("shell", {"command": "echo 'open"}, "not a list of words"),
        ("shell", {"command": "echo {wrod}"}, "wrod"),
        ("shell", {"command": "echo {artifact.log}"}, "artifact.log"),
        ("shell", {"command": "cat", "stdin": "wrod"}, "wrod"),
        ("shell", {"command": "sh -c 'echo {word}'"}, "would become code"),
        ("container", {}, "image"),
        ("container", {"image": "alpine", "network": "host"}, "host"),
        ("inference", {"temperature": "warm"}, "temperature"),
        ("inference", {"responseFormat": "yaml"}, "yaml"),
    ],
)
def test_planning_refuses_a_config_that_could_never_work(impl, config, named):
    with pytest.raises(Refused, match=f"node 'call'.*{named}") as refusal:
        outlined(calling(impl, config))
    assert refusal.value.code == "CH-4250"


def test_braces_in_a_script_are_left_alone():
    flow = calling("shell", {"command": "sh -c 'echo ${HOME} {a,b} \"$1\"' - {word}"})
    assert outlined(flow).operations[0].idempotent


def test_a_bad_config_starts_no_run(home):
    file = saved(calling("http", {"method": "POTS"}), home)
    for command in ("plan", "run"):
        assert chordal(command, file, "--json", cwd=home, expect=1).json["errors"][0]["code"] == "CH-4250"
    assert "builtin" not in chordal("runs", cwd=home, expect=0).out


def test_a_fleet_refuses_a_retry_of_a_built_in_step_that_cannot_be_repeated(fleet):
    with pytest.raises(Refused) as refusal:
        fleet.client.submit(calling("smtp", {}, retry=3, queue="mail"))
    assert refusal.value.code == "HX-3301"


def test_a_built_in_step_that_is_not_allowed_is_not_taken_for_a_misspelling():
    nodes = list(plan_document(calling("http", {}).to_bytes()).plan.graphs[0].nodes.values())
    with pytest.raises(Refused, match="CHORDAL_ALLOW"):
        check_steps(nodes, {"chordal.smtp"}, (), "no worker has it")
