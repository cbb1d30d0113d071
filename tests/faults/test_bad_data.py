"""One run's damaged or awkward data stops that run, with the reason, and nothing else."""

import shutil
from itertools import count

import pytest

from chordal import Expr, Workflow
from chordal.rules import runner
from chordal.rules.attempts.claims import StepTerms
from chordal.testing.virtual import VirtualFleet
from chordal_shared import values
from chordal_shared.errors import ChordalError, Failure, Unavailable
from chordal_shared.model.attempt import Contract, Report
from chordal_shared.settings import Settings
from support.by_hand import SlotByHand
from support.faults import ended, frozen
from support.lifecycle import assert_sound

LARGE = "x" * 300_000
CONTRACTS = {
    "pay": Contract(idempotent=False),
    "probed": Contract(idempotent=False, probe=True, fences=True),
}


class Scene(VirtualFleet):
    """Every message goes to a new process, which remembers no value. Steps return `answers[impl]`."""

    def __init__(self, folder, **settings):
        self.folder = folder / "store"
        super().__init__(Settings(url="redis://virtual", lease=2.0, store=str(self.folder), **settings))
        self.client.engine.store.join()
        self.call, self.keys = self.ledger.connection.call, self.ledger.keys
        self.answers, self.called, self._slots = {}, [], count()

    def terms(self, node):
        return StepTerms(CONTRACTS.get(node.impl, Contract()), None)

    def target(self, call):
        return None

    def start(self, flow, run_id="run", **inputs):
        return self.submit(self.client.documents.prepare(flow), run_id, inputs)

    def take(self):
        slot = f"host:{next(self._slots)}"
        assignment = SlotByHand(self.engine(slot), self)
        assignment.take(self.messages.popleft())
        return assignment

    def serve(self, assignment, reports=()):
        while reports or assignment.has_work:
            reports = [(claim, self._answer(claim)) for claim in assignment.commit_and_claim(reports)]

    def play(self, timers=20):
        for _ in range(timers):
            while self.messages:
                self.serve(self.take())
            if not self.skip_to_next_timer():
                break
        assert not self.call("KEYS", self.keys.assignments("*")) and not self.call("EXISTS", self.keys.leases)

    def blobs(self):
        return [path for path in (self.folder / "blobs").rglob("*") if path.is_file()]

    def _answer(self, claim):
        self.called.append(claim.invocation.operation)
        answer = self.answers.get(claim.invocation.node.impl, {})
        if isinstance(answer, Report):
            return answer
        return Report("returned", {name: values.encode(value) for name, value in answer.items()})


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


def codes(run):
    return [error["code"] for error in run.status().errors]


def reader(impl="read", handled=False):
    flow = Workflow("reader")
    start = flow.source("start", outputs={"text": "string"})
    read = flow.task("read", impl, inputs={"text": start["text"]})
    if handled:
        flow.edge(read, flow.task("mend", "mend"), type="error")
    return flow


def booking():
    flow = Workflow("booking")
    pay = flow.task("pay", "pay", outputs=["receipt"]).undone_by(flow.task("refund", "refund"))
    return flow, pay


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text('"other"')])
def test_a_lost_value_fails_the_step_that_needs_it_as_any_failure_would(scene, damage):
    plain = scene.start(reader(), "plain", text=LARGE)
    handled = scene.start(reader(handled=True), "handled", text=LARGE)
    damage(*scene.blobs())
    scene.play()
    assert (plain.summary().outcome, codes(plain)) == ("failed", ["CH-4165"])
    assert str(scene.folder) in plain.status().errors[0]["message"]
    assert (handled.summary().outcome, scene.called) == ("succeeded", ["mend"])
    assert_sound(plain)


def test_a_value_damaged_in_redis_is_not_given_to_a_step(scene):
    run = scene.start(reader(), text="x" * 20_000)
    (digest,) = scene.call("HKEYS", scene.keys.blobs(run.id))
    scene.call("HSET", scene.keys.blobs(run.id), digest, '"other"')
    scene.play()
    assert (codes(run), scene.called) == (["CH-4165"], [])


def test_a_store_that_is_away_is_waited_for_and_no_value_is_taken_for_lost(scene, tmp_path):
    run = scene.start(reader(), text=LARGE)
    assignment = scene.take()
    assignment.engine.store.open()
    scene.folder.rename(tmp_path / "unmounted")
    with pytest.raises(Unavailable):
        scene.serve(assignment)
    (tmp_path / "unmounted").rename(scene.folder)
    scene.serve(assignment)
    assert run.summary().outcome == "succeeded"


def test_a_value_that_stays_unreadable_in_a_store_that_answers_is_given_up(tmp_path, monkeypatch):
    run = (scene := Scene(tmp_path)).start(reader(), text=LARGE)
    (blob,) = scene.blobs()
    blob.unlink(), blob.mkdir()
    assignment = scene.take()
    with pytest.raises(Unavailable):
        scene.serve(assignment)
    monkeypatch.setattr("chordal.engine.blobs._LEASES_TO_READ", 0)
    scene.serve(assignment)
    assert codes(run) == ["CH-4165"]


def test_a_result_too_large_for_redis_waits_for_the_store(tmp_path):
    scene = Scene(tmp_path, max_value_bytes=100_000)
    run = scene.start(booking()[0])
    assignment = scene.take()
    reports = [(*assignment.commit_and_claim(), Report("returned", {"receipt": values.encode(LARGE)}))]
    (scene.folder / "blobs").write_text("in the way")
    with pytest.raises(Unavailable):
        scene.serve(assignment, reports)
    (scene.folder / "blobs").unlink()
    scene.serve(assignment, reports)
    assert run.summary().outcome == "succeeded"


def test_an_effect_in_doubt_whose_inputs_are_lost_is_held_and_asked_about_once_they_are_back(scene):
    run = scene.start(reader("probed"), text=LARGE)
    assignment = scene.take()
    assignment.commit_and_claim()
    scene.bury(assignment.slot)
    (blob,) = scene.blobs()
    kept = blob.read_bytes()
    blob.unlink()
    scene.play(3)
    assert (run.summary().outcome, scene.called) == ("held", [])
    assert "CH-4165" in run.status().errors[0]["message"]
    blob.write_bytes(kept)
    scene.answers["probed"] = Report("committed")
    scene.play()
    assert run.summary().outcome == "succeeded"


def test_a_loop_whose_items_are_lost_waits_for_the_payments_under_way(scene):
    flow = Workflow("payments")
    start = flow.source("start", outputs={"items": "array<string>"})
    flow.for_each("each", start["items"], flow.task("pay", "pay"), max_iterations=99, max_concurrency=2)
    run = scene.start(flow, items=[f"{index}" + "x" * 4000 for index in range(80)])
    slow = scene.take()
    claims = slow.commit_and_claim()
    scene.blobs()[0].unlink()
    scene.serve(scene.take())
    assert run.summary().result is None
    scene.serve(slow, [(*claims, Report("returned"))])
    scene.play()
    assert (run.summary().outcome, run.summary().progress.running) == ("failed", 0)
    assert "CH-4165" in run.status().errors[-1]["message"]
    assert_sound(run)


def test_a_condition_on_a_lost_value_stops_the_run_and_what_was_paid_is_refunded(scene):
    flow, pay = booking()
    start = flow.source("start", outputs={"text": "string"})
    flow.task("ship", "ship", after=[start, pay], when=Expr("len(start.text) > 0"))
    run = scene.start(flow, text=LARGE)
    scene.blobs()[0].unlink()
    scene.play()
    assert (run.summary().outcome, codes(run)) == ("compensated", ["CH-4165"])
    assert scene.called == ["pay", "pay:undo/refund"]
    assert ["is not in the store" in str(problem) for problem in run.verify().problems] == [True]


def test_a_receipt_that_a_loop_nests_too_deep_is_committed_and_fails_only_its_reader(scene):
    flow = Workflow("deep")
    pay = flow.task("pay", "pay", outputs=["receipt"])
    each = flow.for_each("each", [1], pay, max_iterations=1, outputs=["receipt"])
    flow.sink("end", inputs={"receipts": each["receipt"]})
    scene.answers["pay"] = {"receipt": nested(values.MAX_DEPTH)}
    run = scene.start(flow)
    scene.play()
    status = run.status()
    assert (status.nodes["pay"], status.nodes["end"], codes(run)) == ("SUCCEEDED", "FAILED", ["CH-4167"])
    assert run.verify().intact


@pytest.mark.parametrize("chore", ["notify", "close"])
def test_a_receipt_is_committed_whatever_follows_and_a_run_that_cannot_unwind_ends(scene, monkeypatch, chore):
    run = scene.start(booking()[0])
    monkeypatch.setitem(runner.RULES, chore, lambda *_: 1 / 0)
    scene.play()
    status = run.status()
    assert (status.outcome, status.nodes["pay"], set(codes(run))) == ("failed", "SUCCEEDED", {"CH-4166"})
    assert "ZeroDivisionError" in status.errors[0]["message"]
    assert not scene.call("EXISTS", scene.keys.timers)
    assert run.verify()


def test_a_run_that_cannot_unwind_does_not_end_while_an_effect_is_open(scene, monkeypatch):
    flow, _ = booking()
    flow.task("other", "other")
    run = scene.start(flow)
    paying = scene.take()
    claims = paying.commit_and_claim()
    monkeypatch.setitem(runner.RULES, "notify", lambda *_: 1 / 0)
    scene.serve(scene.take())
    for _ in range(5):
        scene.skip_to_next_timer()
    assert run.summary().result is None
    scene.serve(paying, [(*claims, Report("returned"))])
    scene.play()
    assert (run.summary().outcome, run.status().nodes["pay"]) == ("failed", "SUCCEEDED")


@pytest.mark.parametrize(
    ("report", "outcome"),
    [
        (Report("returned", log="\udc80"), "succeeded"),
        (Report("returned", facts={"what": object()}), "succeeded"),
        (Report("declined", failure=Failure("CH-4001", "no \udc80")), "failed"),
    ],
)
def test_a_report_that_cannot_be_written_whole_still_counts(scene, report, outcome):
    run = scene.start(booking()[0])
    scene.answers["pay"] = report
    scene.play()
    assert (run.summary().outcome, scene.called, scene.client.effects()) == (outcome, ["pay"], [])


@pytest.mark.parametrize("what", ["record", "head", "plan", "plan's text"])
def test_a_run_that_is_damaged_in_redis_ends_and_holds_up_no_other(scene, what):
    damaged = scene.start(reader(), "damaged", text="a")
    sound = scene.start(booking()[0], "sound")
    plan = scene.keys.plan(scene.client.engine.cached_snapshot(damaged.id).head.plan)
    commands = {
        "record": ("HSET", scene.keys.run(damaged.id), "read", "{"),
        "plan": ("DEL", plan),
        "plan's text": ("HSET", plan, "plan", "junk"),
        "head": ("HSET", scene.keys.run(damaged.id), "@head", "{"),
    }
    scene.call(*commands[what])
    scene.play()
    assert (damaged.summary().outcome, sound.summary().outcome) == ("failed", "succeeded")


@pytest.mark.parametrize("slot_dies", [False, True])
def test_a_run_ends_after_its_other_steps_when_a_running_payments_record_is_damaged(scene, slot_dies):
    flow, _ = booking()
    flow.task("other", "pay")
    run = scene.start(flow)
    first, second = scene.take(), scene.take()
    (damaged,), (sound,) = first.commit_and_claim(), second.commit_and_claim()
    scene.call("HSET", scene.keys.run(run.id), damaged.ref.id, "{")
    if slot_dies:
        scene.bury(first.slot)
    else:
        scene.serve(first, [(damaged, Report("returned"))])
    for _ in range(5):
        scene.skip_to_next_timer()
    assert run.summary().result is None
    scene.serve(second, [(sound, Report("returned"))])
    scene.play()
    assert (run.summary().outcome, scene.called) == ("failed", [])
    assert not scene.call("EXISTS", scene.keys.timers)
    with pytest.raises(ChordalError):
        run.resume()


def test_a_worker_s_own_trouble_is_not_laid_to_the_run(tmp_path):
    (policy := tmp_path / "policy.toml").write_text("[policy]")
    run = (scene := Scene(tmp_path, policy=str(policy))).start(booking()[0])
    assignment = scene.take()
    policy.rename(tmp_path / "away")
    with pytest.raises(Unavailable, match="policy"):
        scene.serve(assignment)
    (tmp_path / "away").rename(policy)
    scene.serve(assignment)
    assert run.summary().outcome == "succeeded"


def test_a_plan_of_a_later_format_is_left_for_another_worker(scene, monkeypatch):
    run = scene.start(booking()[0])
    with monkeypatch.context() as older:
        older.setattr("chordal.engine.plans.PLAN_FORMAT", 0)
        scene.play()
    assert (run.summary().outcome, codes(run)) == ("running", [])
    scene.sweeper._lease = 0
    for _ in range(2):
        scene.sweeper.resend_lost_offers()
    scene.play()
    assert run.summary().outcome == "succeeded"


def test_timers_that_cannot_be_read_or_done_hold_up_no_other(scene):
    flow = Workflow("nap")
    flow.wait("nap", seconds=1)
    run = scene.start(flow)
    for entry in ("junk", '["run","of-a-later-version",[]]', '["","admit",[]]'):
        scene.call("ZADD", scene.keys.timers, 0, entry)
    scene.now += 2
    scene.sweeper.fire_timers()
    assert (run.summary().outcome, codes(run)) == ("succeeded", [])


def test_real_slots_outlive_runs_whose_values_are_lost(fleet):
    worker = fleet.start_worker()
    (slot,) = worker.slots()
    with frozen(slot.pid):
        runs = [fleet.client.submit(reader("plain"), {"text": LARGE}) for _ in range(3)]
        shutil.rmtree(fleet.folder / "store" / "blobs")
    assert ended(fleet.pay("blind")).outcome == "succeeded"
    assert [[error["code"] for error in ended(run).errors] for run in runs] == [["CH-4165"]] * 3
    assert worker.slots() == [slot]


def test_a_real_slot_outlives_runs_that_cannot_be_decoded(fleet):
    worker, ledger = fleet.start_worker(), fleet.client.engine.ledger
    (slot,) = worker.slots()
    fields = ("read", "start", "@head", "@halt:", "=ready", "@pause")
    damages = [("HSET", field, junk) for field in fields for junk in (b"{", b"\xff")]
    with frozen(slot.pid):
        for command, *arguments in (*damages, ("SET", "no hash")):
            run = fleet.client.submit(reader("plain"), {"text": "a"})
            ledger.connection.call(command, ledger.keys.run(run.id), *arguments)
    assert ended(fleet.pay("blind")).outcome == "succeeded"
    assert worker.slots() == [slot]
