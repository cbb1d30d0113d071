import pytest
from msgspec.structs import replace

from chordal_shared.errors import Refused
from chordal_shared.model.plan import Artifact, Plan, Security
from chordal_shared.policy import EffectRules, Policy, Principal, check_effects, check_node, load_policy
from chordal_shared.settings import BadSetting, load_settings
from chordal_shared.steps.definition import step
from support.performing import call_of, perform

CLERK = Policy(principals={"clerk": Principal(("write ledger:*",))}, permissions=("read *",))
WRITE = (("write", "ledger:payables"),)


def verdict(policy, impl="work", artifacts=(), **security):
    call = call_of(impl, security=Security(**security), artifacts=artifacts)
    failure = check_node(call.node, call.graph, policy)
    return failure and failure.code


@pytest.mark.parametrize(
    ("policy", "security", "code"),
    [
        (Policy(), {"classification": "restricted"}, None),
        (Policy(), {"principal": "clerk"}, "HX-4201"),
        (Policy(), {"permissions": WRITE}, "HX-4202"),
        (Policy(), {"isolation": "process"}, "HX-4201"),
        (Policy(), {"isolation": "process", "impl": "chordal.shell"}, None),
        (Policy(), {"isolation": "container", "impl": "chordal.shell"}, "HX-4201"),
        (Policy(), {"isolation": "vm", "impl": "chordal.container"}, "HX-4201"),
        (Policy(isolation={"vm": ("wo*",)}), {"isolation": "vm"}, None),
        (Policy(clearance="internal"), {"classification": "confidential"}, "HX-4202"),
        (CLERK, {"principal": "clerk", "permissions": (*WRITE, ("read", "erp"))}, None),
        (CLERK, {"permissions": WRITE}, "HX-4202"),
        (CLERK, {"principal": "clerk", "permissions": (("write", "bank"),)}, "HX-4202"),
    ],
)
def test_security_is_honoured_through_the_policy_or_refused(policy, security, code):
    assert verdict(policy, **security) == code


def test_reading_data_classified_above_the_node_is_logged_or_denied():
    artifacts = [(Artifact("wages", "dataset", classification="restricted"), "in")]
    report = perform(step("work")(lambda: None), artifacts=artifacts)
    assert report.ending == "returned" and "artifact 'wages' is restricted" in report.log
    assert verdict(Policy(downgrade="deny"), artifacts=artifacts, classification="internal") == "HX-4202"
    assert verdict(Policy(downgrade="deny"), artifacts=artifacts, classification="restricted") is None


def test_a_refused_step_is_never_called():
    calls = []
    report = perform(step("work")(lambda: calls.append(1)), security=Security(principal="root"))
    assert (report.ending, report.failure.code, report.failure.structural, calls) == (
        "declined",
        "HX-4201",
        True,
        [],
    )


@pytest.mark.parametrize(
    ("effects", "allowed"),
    [
        ((), True),
        (("service:mail", "files"), True),
        (None, False),
        (("network",), False),
        (("service:bank",), False),
    ],
)
def test_effects_fail_closed_in_subworkflows_too(effects, allowed):
    policy = Policy(effects=EffectRules(allow=("files", "service:*"), deny=("service:bank",)))
    call = call_of("work", effects=effects)
    plan = Plan(1, (replace(call.graph, nodes={}), call.graph), "", "")
    check_effects(plan, Policy())
    assert (check_node(call.node, call.graph, policy) is None) == allowed
    if allowed:
        check_effects(plan, policy)
    else:
        with pytest.raises(Refused, match="node 'work'"):
            check_effects(plan, policy)


def test_the_policy_comes_from_chordal_toml_or_its_own_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chordal.toml").write_text("lease = 5\n[policy.principals.clerk]\n")
    assert load_policy(load_settings()) == Policy(principals={"clerk": Principal()})
    (tmp_path / "own.toml").write_bytes(b"\xef\xbb\xbf[effects]\r\nallow = ['files']\r\n")
    monkeypatch.setenv("CHORDAL_POLICY", "own.toml")
    assert load_policy(load_settings()) == Policy(effects=EffectRules(allow=("files",)))


@pytest.mark.parametrize(
    "text", [None, "[efects]", "[effects]\nallow = 'files'", "= 1", "[policy]\n[effects]\nallow = []"]
)
def test_a_missing_or_misspelt_policy_is_an_error(tmp_path, text):
    path = tmp_path / "policy.toml"
    if text is not None:
        path.write_text(text)
    with pytest.raises(BadSetting, match=r"policy\.toml"):
        load_policy(load_settings(policy=path))


@pytest.mark.parametrize(
    ("impl", "effects", "allowed"),
    [
        ("chordal.http", (), False),
        ("chordal.http", ("files",), False),
        ("chordal.http", None, False),
        ("chordal.http", ("service:crm",), True),
        ("chordal.file", (), False),
        ("chordal.file", ("files",), True),
        ("chordal.file", None, True),
    ],
)
def test_an_adapter_cannot_hide_what_it_touches(impl, effects, allowed):
    policy = Policy(effects=EffectRules(allow=("*",), deny=("network",), undeclared="allow"))
    call = call_of(impl, effects=effects)
    assert (check_node(call.node, call.graph, policy) is None) == allowed
