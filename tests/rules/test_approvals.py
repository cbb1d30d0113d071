import pytest

from chordal import Escalation, Expr, Refused, Retry, Workflow
from chordal.engine.engine import whoami
from chordal.language.findings import InvalidDocument
from chordal.language.planning.outline import outline
from chordal.language.planning.planner import plan_document
from chordal.testing.simulation import Simulation, simulate
from chordal.testing.simulation.answers import BadScenario
from chordal.testing.virtual import VirtualFleet
from chordal_shared.settings import Settings
from chordal_shared.steps.registry import Registry


def expense(**terms):
    flow = Workflow("expense")
    claim = flow.source("claim", outputs={"manager": "json", "note": "string"})
    review = flow.approval("review", inputs={"what": "Taxi"}, after=claim, **terms)
    wait = flow.wait("paid", event="paid", after=review)
    flow.sink("end", inputs={"who": review["decided_by"], "note": claim["note"]}, after=wait)
    return flow


class Office:
    def __init__(self, **terms):
        self.fleet = VirtualFleet(Settings(), by="sam@laptop")
        self.client, self.flow = self.fleet.client, expense(**terms)
        self.run = self.client.submit(self.flow, {"manager": ["ana"], "note": "a"})

    def named(self, by, run=None):
        self.client.by = by
        return run or self.run

    def refusal(self, by, run=None, outputs=None):
        with pytest.raises(Refused) as refused:
            self.named(by, run).decide("review", outputs or {"approved": True})
        return refused.value.code

    def approve(self, by, run=None):
        self.named(by, run).decide("review", {"approved": True})


def test_only_an_approver_decides_and_the_name_is_a_value():
    office = Office(approvers=[Expr("claim.manager"), "bo@example.com", "sam"])
    others = ("eve", "bo@elsewhere.org", "bo", "Sam", "sam@server", "ana@elsewhere.org", "ana@desk")
    assert {office.refusal(by) for by in others} == {"CH-1140"}
    assert office.refusal("ana", outputs={"approved": True, "decided_by": "bo"}) == "CH-1001"
    (question,) = office.client.inbox()
    assert (question.approvers, question.barred) == (("ana", "bo@example.com", "sam"), ("sam@laptop",))
    assert [port.name for port in question.outputs] == ["approved"]
    assert [len(office.client.inbox(approver=name)) for name in ("ana", "sam", "eve")] == [1, 0, 0]
    assert office.run.waiting_for()[0].startswith("one of ana, bo@example.com, sam to decide 'review'")
    assert office.client.inbox(approver="ana@elsewhere.org") == []
    office.approve("Ana")
    office.run.signal("paid")
    assert office.run.status().outputs["who"] == "Ana"


def test_a_person_who_gives_no_name_answers_as_their_user_on_this_machine(monkeypatch):
    monkeypatch.setenv("LOGNAME", "ana")
    office = Office(approvers="ana")
    office.approve(whoami())
    office.run.cancel()
    assert office.named("bo").fork(inputs={"note": "b"}).status().nodes["review"] == "SUCCEEDED"
    assert [event["by"] for event in office.run.trace() if event.get("event") == "decision"] == ["ana"]


def test_an_answer_from_another_domain_does_not_stand_in_a_fork_that_asks_the_bare_name():
    office = Office(approvers=Expr("claim.manager"))
    run = office.client.submit(office.flow, {"manager": "ana@elsewhere.org", "note": "a"})
    office.approve("ana@elsewhere.org", run)
    run.cancel()
    assert office.named("bo", run).fork(inputs={"manager": "ana"}).status().nodes["review"] == "RUNNING"


def test_the_submitter_answers_only_if_allowed():
    assert Office().refusal("sam@laptop") == "CH-1140"
    office = Office(allow_submitter=True)
    office.approve("sam@laptop")
    assert office.run.status().nodes["review"] == "SUCCEEDED"


def test_a_refusal_stops_the_run_and_is_not_retried():
    office = Office(retry=Retry(3, "none"))
    office.named("ana").decide("review", {"approved": False})
    status = office.run.status()
    assert (status.outcome, status.nodes["paid"]) == ("failed", "PENDING")
    assert [(e["code"], e["class"], e["message"]) for e in status.errors] == [
        ("CH-4340", "refused", "ana refused it")
    ]


def test_escalation_and_the_deadline_hold_with_no_worker_up():
    terms = {"approvers": "ana", "deadline": 100, "escalations": Escalation(10, "cfo")}
    office = Office(**terms)
    assert office.refusal("cfo") == "CH-1140"
    (question,) = office.client.inbox()
    assert (question.deadline - question.escalations[0].at).total_seconds() == 90
    office.fleet.now += 11
    office.approve("cfo")
    late = Office(**terms)
    late.fleet.now += 101
    assert late.refusal("ana") == "CH-1141"


def test_an_open_question_is_escalated_to_the_webhook_and_fails_at_its_deadline():
    office = Office(approvers="ana", deadline=100, escalations=[Escalation(10), Escalation(20, "cfo")])
    for _ in range(3):
        office.fleet.skip_to_next_timer()
    ledger = office.fleet.ledger
    notices = [fields[1] for _, fields in ledger.connection.call("XRANGE", ledger.keys.notices, "-", "+")]
    assert notices == ["escalated", "escalated", "failed"]
    assert office.run.status().errors[0]["code"] == "HX-4108"


def test_no_submitter_in_the_family_may_answer():
    office = Office()
    office.run.cancel()
    resumed = office.named("bo").resume()
    assert [office.refusal(by, resumed) for by in ("sam", "bo")] == ["CH-1140"] * 2
    office.approve("ana", resumed)


@pytest.mark.parametrize(
    ("by", "manager", "state"),
    [("bo", "ana", "SUCCEEDED"), ("ana", "ana", "RUNNING"), ("bo", "di", "RUNNING")],
)
def test_a_fork_asks_again_if_its_author_decided_or_the_decider_is_no_approver(by, manager, state):
    office = Office(approvers=Expr("claim.manager"))
    office.approve("ana")
    office.run.cancel()
    fork = office.named(by).fork(inputs={"manager": manager, "note": "b"})
    assert fork.status().nodes["review"] == state


@pytest.mark.parametrize("manager", [[], "", [7], {}])
def test_an_approver_that_names_nobody_fails_the_node(manager):
    result = simulate(expense(approvers=Expr("claim.manager")), inputs={"manager": manager})
    assert [error["code"] for error in result.errors] == ["CH-4341"]


def test_a_simulation_answers_as_the_first_approver_or_as_scripted():
    flow = expense(approvers=["ana", "bo"], deadline=5)
    assert simulate(flow).outputs["who"] == "ana"
    assert simulate(flow, {"review": {"approved": True, "decided_by": "bo"}}).outputs["who"] == "bo"
    assert simulate(flow, {"review": {"approved": False}}).outcome == "failed"
    assert Simulation(flow, defaults=False).finish().seconds == 5
    with pytest.raises(BadScenario, match="eve may not decide"):
        simulate(flow, {"review": {"approved": True, "decided_by": "eve"}})


def test_the_plan_says_who_decides():
    flow = expense(approvers=["ana", "bo"], deadline=60, escalations=Escalation(30, "cfo"))
    review = outline(plan_document(flow.to_bytes()).plan, Registry()).operations[1]
    assert review.terms[:2] == (
        "decided by ana or bo, but not by the submitter",
        "escalated after 30 s to cfo",
    )


@pytest.mark.parametrize(
    "terms",
    [
        {"deadline": 5, "on_timeout": "skip"},
        {"deadline": 5, "escalations": Escalation(5)},
        {"escalations": Escalation(5, "cfo")},
        {"outputs": {"approved": "string"}},
        {"approvers": " "},
    ],
)
def test_an_approval_that_could_not_work_is_refused(terms):
    with pytest.raises(InvalidDocument, match="CH-2136"):
        plan_document(expense(**terms).to_bytes())
