"""How long recovery takes by the ledger's clock. It is virtual here, so the machine's load has no say."""

import heapq
from types import SimpleNamespace

import pytest

from chordal import Workflow
from chordal.maintenance import service, sweeper
from chordal.rules.attempts.claims import TIMEOUT_GRACE, StepTerms
from chordal.testing.virtual import VirtualFleet
from chordal_shared.ledger import assignments
from chordal_shared.model.attempt import Contract
from chordal_shared.settings import Settings
from support.by_hand import SlotByHand

PLAIN_STEPS = SimpleNamespace(terms=lambda node: StepTerms(Contract(), None))


class Survivor:
    """Another host's background tasks, each done exactly when it asks to be."""

    def __init__(self, fleet):
        self._fleet = fleet
        tasks = service.Service(fleet.engine("survivor")).periodic_tasks()
        self._agenda = [(fleet.now, place, task) for place, task in enumerate(tasks)]

    def work_until(self, condition):
        while not condition():
            self._fleet.now, place, task = heapq.heappop(self._agenda)
            heapq.heappush(self._agenda, (self._fleet.now + max(task(), 0.001), place, task))


def virtual_fleet(monkeypatch, tmp_path, **settings):
    fleet = VirtualFleet(Settings(url="redis://virtual", witness=str(tmp_path), **settings))
    for module in (service, sweeper):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: fleet.now))
    return fleet


def start_a_timed_step(fleet, name):
    """Returns a function that tells whether it has been timed out. Its slot never reports."""
    flow = Workflow("work")
    flow.task("work", "plain", timeout=1)
    run = fleet.submit(fleet.client.documents.prepare(flow), name)
    slot = SlotByHand(fleet.engine(f"{name}:1"), PLAIN_STEPS)
    assert slot.take(fleet.messages.popleft()) and slot.commit_and_claim()

    def is_timed_out():
        assignments.renew(fleet.ledger, [slot.slot])
        return run.status().nodes["work"] != "RUNNING"

    return is_timed_out


def test_a_keeper_that_first_connects_after_an_outage_gives_earlier_steps_a_lease_to_report(
    monkeypatch, tmp_path
):
    fleet = virtual_fleet(monkeypatch, tmp_path, lease=6.0)
    earlier = start_a_timed_step(fleet, "earlier")
    fleet.now += 5
    keeper, connected_at = Survivor(fleet), fleet.now
    later = start_a_timed_step(fleet, "later")

    keeper.work_until(lambda: earlier() | later())
    assert not earlier() and fleet.now < connected_at + 1 + TIMEOUT_GRACE + 0.2
    keeper.work_until(earlier)
    assert 6 <= fleet.now - connected_at < 7


@pytest.mark.parametrize("lease", [{}, {"lease": 2.0}], ids=["default", "short"])
@pytest.mark.parametrize("killed_with", ["the message", "the offer", "the step"])
def test_a_killed_workers_step_runs_elsewhere_within_the_lease_and_two_seconds(
    monkeypatch, tmp_path, lease, killed_with
):
    fleet = virtual_fleet(monkeypatch, tmp_path, **lease)
    survivor, started = Survivor(fleet), fleet.now
    survivor.work_until(lambda: fleet.now > started + 0.6)
    flow = Workflow("work")
    flow.task("work", "plain")
    run = fleet.submit(fleet.client.documents.prepare(flow), "run")
    doomed, other = (SlotByHand(fleet.engine(slot), PLAIN_STEPS) for slot in ("a:1", "b:1"))

    message = fleet.messages.popleft()
    if killed_with != "the message":
        assert doomed.take(message)
    if killed_with == "the step":
        assert doomed.commit_and_claim()
    # At the worst moment: its lease has just been written, and nobody sees it die.
    killed_at = fleet.now
    survivor.work_until(lambda: fleet.messages or fleet.now > killed_at + 30)

    assert other.take(fleet.messages.popleft()) and other.commit_and_claim()
    *_, running = (event for event in run.trace() if event.get("to") == "RUNNING")
    assert running["worker"] == "b:1"
    assert running["time"] - killed_at <= fleet.settings.lease + 2 <= 20
