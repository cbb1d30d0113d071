"""The names that the ledger and bundles hold, which a rename in Python must leave alone."""

import msgspec
import pytest

from chordal.rules.graph.compensation import CompensationState, Cursor
from chordal.rules.runner import RULES
from chordal_shared.model import deferred, fields
from chordal_shared.model.deferred import DeferredEntry
from chordal_shared.model.records import Operation

TASKS = {
    '"open",["child/",500]': deferred.OpenGraph(prefix="child/", done=500),
    '"notify",["a"]': deferred.NotifyTargets(operation="a"),
    '"notify",["a",500]': deferred.NotifyMoreTargets(operation="a", done=500),
    '"judge",["a"]': deferred.EvaluateJoin(operation="a"),
    '"close",[""]': deferred.CloseGraph(prefix=""),
    '"tend",["a"]': deferred.AdvanceLoop(operation="a"),
    '"iterated",["a[0]/b"]': deferred.AdvanceIteration(operation="a[0]/b"),
    '"retry",["a",2]': deferred.RetryOperation(operation="a", fence=2),
    '"timeout",["a",1]': deferred.TimeOutAttempt(operation="a", attempt=1),
    '"follow-up",["a",2]': deferred.RecheckEffect(operation="a", fence=2),
    '"called",["a:call/b"]': deferred.NotifyCaller(operation="a:call/b"),
    '"stop",["a",0]': deferred.StopChildren(container="a", done=0),
    '"outrun",["a",0]': deferred.CancelLosers(join="a", done=0),
    '"unwind",[""]': deferred.AdvanceCompensation(prefix=""),
    '"unwind-one",["a[0]/b"]': deferred.AdvanceWaveMember(operation="a[0]/b"),
    '"undone",["a:undo/b"]': deferred.RecordCompensator(operation="a:undo/b"),
    '"elapse",["a",1]': deferred.EndTimedWait(operation="a", fence=1),
    '"wake",["resume",0]': deferred.WakeWaiters(topic="resume", done=0),
    '"rouse",["a"]': deferred.RecheckWait(operation="a"),
    '"escalate",["a",1,0]': deferred.Escalate(operation="a", attempt=1, position=0),
    '"end-replay",[]': deferred.EndReplay(),
    '"permitted",["a","p",false]': deferred.AcceptPermit(operation="a", permit="p", urgent=False),
    '"free-permits",["a","p"]': deferred.FreeHeldPermits(operation="a", permit="p"),
    '"forfeit",["a","p"]': deferred.ForfeitPermits(operation="a", permit="p"),
    '"admit",["l"]': deferred.GrantPermits(allowance="l"),
    '"count-start",["p"]': deferred.CountStart(permit="p"),
    '"release",[["p"],true]': deferred.ReturnPermits(permits=["p"], started=True),
    '"release",[["p"],true,null]': deferred.ReturnTimedPermits(permits=["p"], started=True, seconds=None),
    '"abandon",[]': deferred.AbandonRun(),
}


@pytest.mark.parametrize(("stored", "task"), TASKS.items())
def test_a_task_keeps_its_stored_text_as_a_timer_and_as_a_follow_up(stored, task):
    text = f'["r",{stored}]'
    assert task.text("r") == text
    timer, follow_up = DeferredEntry.parse(text), DeferredEntry.parse(text + "17")
    assert (timer.run, timer.task, timer.is_follow_up) == ("r", task, False)
    assert (follow_up.task, follow_up.is_follow_up) == (task, True)


def test_every_kind_of_task_has_a_rule():
    kinds = {kind.name for kind in deferred.DeferredTask.__subclasses__() if kind is not deferred.UnknownTask}
    assert kinds == set(RULES) == {task.name for task in TASKS.values()}


@pytest.mark.parametrize("text", ['["r","from-a-later-version",[1,["x"]]]', '["r","judge",[]]'])
def test_a_task_that_fits_no_class_is_written_back_as_it_was(text):
    assert DeferredEntry.parse(text).task.text("r") == text


@pytest.mark.parametrize(
    ("record", "names"),
    [
        (
            Operation,
            "state attempt fence holder waiting item index undelivered received outputs failure "
            "inputs_digest code_digest effect epoch generation keyed reused cached_by cached_operations "
            "excused losses accompanied alone company maybe_applied withheld permits needs misfits "
            "version chosen length items_digest keyed_by_file last tried shown unwinder sub_call answered "
            "made_calls committed_call open_calls doubted_call ending failed_calls failure_stands asking "
            "in_batch usage cut_short reserves_intent",
        ),
        (Cursor, "prefix left route undone spoilt any_undone any_spoilt floor"),
        (CompensationState, "levels checked inherited wave in_waves member_of"),
    ],
)
def test_a_record_keeps_its_stored_fields(record, names):
    assert [field.encode_name for field in msgspec.structs.fields(record)] == names.split()


def test_no_field_can_be_taken_for_another_or_for_an_operation():
    names = [value for name, value in vars(fields).items() if name.isupper() and isinstance(value, str)]
    prefixes = [name for name in names if name.endswith(":")]
    assert len(set(names)) == len(names)
    assert not any(map(fields.is_operation, names))
    assert not any(fields.item_field(name, 1).startswith(tuple(prefixes)) for name in {*names} - {*prefixes})
