"""Compares a replay with its source."""

from typing import Any, Literal

import msgspec

from chordal.history.view import RunView
from chordal.rules.digests import digest_of
from chordal_shared.model.fields import HALT
from chordal_shared.model.lifecycle import CANCELLED, SUCCEEDED, UNREACHED
from chordal_shared.model.operation_id import is_call, step_of
from chordal_shared.model.records import Operation

COMPARED = ("outcome", "run outputs", "state", "inputs", "outputs", "error code", "route")
NOT_COMPARED = ("times", "attempts", "logs", "code", "environment", "artifacts' content", "remote systems")


class ReplayDifference(msgspec.Struct, frozen=True):
    """A field that differs. `operation` is empty for the run as a whole."""

    operation: str
    field: str
    source: Any
    replay: Any


class ReplayVerdict(msgspec.Struct):
    """How a replay compares. `match` covers only the `compared` fields of operations not `left_out`."""

    verdict: Literal["match", "mismatch"]
    source: str
    run: str
    compared: tuple[str, ...]
    not_compared: tuple[str, ...]
    executed: int
    """How many steps were run again."""
    from_record: int
    differences: list[ReplayDifference]
    left_out: list[str]
    """Operations that one of the runs never finished, because it was stopping or a race was over."""


class ComparedRun:
    """What is compared of an ended run. The run itself is under the empty id."""

    def __init__(self, view: RunView) -> None:
        self.run = view.id
        self.operations = dict(view.operations())
        self.stopped = any(field.startswith(HALT) for field, _ in view.all_fields())
        result = view.result()
        assert result is not None
        self.finished = {name: _fields(view, op) for name, op in self.operations.items() if _is_finished(op)}
        self.finished[""] = {"outcome": result.outcome, "run outputs": view.values(result.outputs)}

    def state_of(self, operation: str) -> dict[str, Any]:
        return {"state": (self.operations.get(operation) or Operation()).visible_state}


def compare(source: ComparedRun, replay: ComparedRun) -> ReplayVerdict:
    differences, left_out = [], []
    for name in sorted(source.finished.keys() | replay.finished.keys()):
        old, new = source.finished.get(name), replay.finished.get(name)
        caller = replay.operations.get(step_of(name)) if is_call(name) else None
        if old and new:
            differences += _differences(name, old, new)
        elif caller and caller.reused:
            continue  # Its step was taken from the record whole.
        elif source.stopped or replay.stopped or _was_cut_short(source.operations.get(name)):
            left_out.append(name)
        else:
            differences += _differences(name, source.state_of(name), replay.state_of(name))
    made = replay.operations.values()
    return ReplayVerdict(
        "mismatch" if differences else "match",
        source.run,
        replay.run,
        COMPARED,
        NOT_COMPARED,
        executed=sum(op.code_digest is not None and not op.reused for op in made),
        from_record=sum(op.reused is not None for op in made),
        differences=differences,
        left_out=left_out,
    )


def _was_cut_short(op: Operation | None) -> bool:
    return op is not None and (op.state == CANCELLED or op.lost_race)


def _is_finished(op: Operation) -> bool:
    """Whether it ran to its end. A loop member's top-level record only repeats one of its iterations."""
    is_stand_in = not op.attempt and op.state == SUCCEEDED
    return not (op.state == UNREACHED or is_stand_in or _was_cut_short(op))


def _differences(operation: str, old: dict[str, Any], new: dict[str, Any]) -> list[ReplayDifference]:
    # By digest, since Python takes 1, 1.0 and true to be equal.
    return [
        ReplayDifference(operation, field, value, new[field])
        for field, value in old.items()
        if digest_of(value) != digest_of(new[field])
    ]


def _fields(view: RunView, op: Operation) -> dict[str, Any]:
    return {
        "state": op.state,
        "inputs": op.inputs_digest if op.received is None else digest_of(view.values(op.received)),
        "outputs": view.values(op.outputs),
        "error code": op.failure.code if op.failure else None,
        "route": op.chosen,
    }
