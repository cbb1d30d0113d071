"""The record of a cancelled run: what was stopped, what was left behind, and whether to run it again."""

from collections import defaultdict

import msgspec

from chordal.history.view import RunView
from chordal.rules.graph_index import OperationRef
from chordal.rules.operations import left_in_place
from chordal_shared.model.events import CancelEvent, EndedEvent, LateEvent, MoveEvent
from chordal_shared.model.fields import ERRORS, NOT_UNDONE, PRIOR_RESULT, RESTORED, UNDONE, is_operation
from chordal_shared.model.lifecycle import CANCELLED, COMPENSATED, FAILED, RUNNING, SUCCEEDED
from chordal_shared.model.operation_id import (
    attempt_order,
    compensated_by,
    is_in_compensator,
    stable_id,
    step_of,
)
from chordal_shared.model.prior_results import PriorResult
from chordal_shared.model.records import Error, Halt, Operation

_LEFT_IN_PLACE = ("CH-4104", "CH-4108", "HX-4110")
_MOST_LISTED = 100


class Cleanup(msgspec.Struct, frozen=True):
    """How compensation went. `outcome` is `not requested`, `under way`, `complete` or `incomplete`."""

    outcome: str
    undone: list[str]
    failed: list[str]
    """The compensators that failed."""
    left: list[str] = []
    """What a compensator covers and has not undone, whichever member of the family did it."""


class Cancellation(msgspec.Struct, frozen=True):
    """What a cancellation stopped and what it left behind.

    Times are in seconds since 1970. Each list has at most a hundred operations; `counts` is exact.
    """

    by: str | None
    reason: str | None
    requested_at: float | None
    seen_at: float | None
    """When the first operation stopped or ended after the request."""
    ended_at: float | None
    stopped: list[str]
    """Those that had started. The rest of the cancelled ones are counted as `never_started`."""
    unconfirmed: list[str]
    """Those told to stop whose worker has not yet reported that they did."""
    cleanup: Cleanup
    committed: list[str]
    """Steps that took effect and were not undone."""
    unknown: list[str]
    """Steps that may or may not have taken effect."""
    counts: dict[str, int]
    safe_to_rerun: bool
    why: str


class EffectsLeft:
    """A run's operations, sorted by what they have left behind, with what it inherited and did not reach."""

    def __init__(self, view: RunView) -> None:
        self.groups: dict[str, set[str]] = defaultdict(set)
        self._program = view.program
        self._ops: dict[str, Operation] = {}
        self._marks: dict[str, str] = {}
        inherited, errors = {}, []
        for field, text in view.all_fields():
            if is_operation(field):
                self._ops[field] = msgspec.json.decode(text, type=Operation)
            elif field.startswith(PRIOR_RESULT):
                inherited[field.removeprefix(PRIOR_RESULT)] = msgspec.json.decode(text, type=PriorResult)
            elif field.startswith(ERRORS + ":"):
                errors.append(msgspec.json.decode(text, type=Error))
            elif field in (UNDONE, NOT_UNDONE, RESTORED):
                self._marks[field] = text
        for operation, op in self._ops.items():
            self._sort(self._program.locate(operation), op)
        # Each operation under its stable id, as of the last attempt of its loops and subworkflows.
        tried = {
            stable_id(name): name for name in sorted(self._ops, key=attempt_order) if self._ops[name].attempt
        }
        for name, prior in inherited.items():
            self._sort_inherited(name, prior, tried)
        self.groups["left"] = set(filter(None, map(self._left_by, errors)))

    def listed(self, group: str) -> list[str]:
        return sorted(self.groups[group])[:_MOST_LISTED]

    @property
    def risk(self) -> str | None:
        """Why a new run of the same work could repeat an effect."""
        if at_risk := self.groups["at_risk"]:
            more = f" and {len(at_risk) - 1:,} more" if len(at_risk) > 1 else ""
            return f"a new run has new keys, so it could repeat the effect of {min(at_risk)!r}{more}"
        if RESTORED in self._marks:
            return "the ledger was restored from a backup, and may have forgotten an effect"
        return None

    def cleanup(self, outcome: str | None = None) -> Cleanup:
        """Reports the compensation, as finished unless `outcome` says otherwise."""
        is_marked = self._marks.get(UNDONE) == "false" or bool(self._marks.keys() - {UNDONE})
        outcome = outcome or ("incomplete" if is_marked or self.groups["left"] else "complete")
        return Cleanup(outcome, self.listed("undone"), self.listed("failed"), self.listed("left"))

    def _sort(self, ref: OperationRef, op: Operation) -> None:
        groups, node = self.groups, ref.node
        is_step = op.effect if op.sub_call else node.impl and node.type not in ("transform", "human")
        if op.state == CANCELLED:
            groups["stopped" if op.attempt else "never_started"].add(ref.id)
        if is_in_compensator(ref.id):
            if op.state == FAILED and op.sub_call is None:
                groups["failed"].add(ref.id)
        elif op.attempt and op.state == COMPENSATED:
            groups["undone"].add(ref.id)
        elif is_step and (fate := _fate(op)) and not self._is_undone(self._caller_of(ref.id)):
            groups[fate].add(ref.id)
            if op.effect or not node.idempotent:
                groups["at_risk"].add(ref.id)

    def _sort_inherited(self, name: str, prior: PriorResult, tried: dict[str, str]) -> None:
        effect = prior.effect or prior.applied
        if effect is None or is_in_compensator(name):
            return
        own, step = self._ops.get(tried.get(name, "")), tried.get(step_of(name))
        is_settled_here = own and (
            own.state == COMPENSATED
            or _fate(own)
            or (prior.effect and own.effect and own.effect.is_proven_absent)
        )
        if not is_settled_here and not (step and self._is_undone(step, has_effect=prior.effect is not None)):
            self.groups["committed" if effect.doubt in (None, "unusable") else "unknown"].add(name)
            if effect.contract or effect.doubt == "late":
                self.groups["at_risk"].add(name)

    def _caller_of(self, operation: str) -> str:
        while call := self._ops[operation].sub_call:
            operation = call.caller
        return operation

    def _is_undone(self, step: str, *, has_effect: bool = False) -> bool:
        """Whether it was compensated, itself or with a loop or subworkflow that it is in."""
        ref, op = self._program.locate(step), self._ops[step]
        if not any(self._ops[cover.id].state == COMPENSATED for cover in left_in_place.covers_of(ref)):
            return False
        return (
            not (has_effect or op.effect or op.committed_call)
            or left_in_place.hidden_by(ref, self._ops) is None
        )

    def _left_by(self, error: Error) -> str | None:
        """The operation whose effect an error says was not undone. A compensator's is what it undoes."""
        if error.failure.code not in _LEFT_IN_PLACE:
            return None
        name = error.operation if error.failure.code == "CH-4104" else compensated_by(error.operation)
        # An error with no attempt is about an inherited effect, which was not reached.
        is_undone = error.attempt and name in self._ops and self._is_undone(self._caller_of(name))
        return None if is_undone else name


def read_cleanup(view: RunView) -> Cleanup | None:
    """Returns a failed run's compensation, if that was incomplete."""
    undone, *others = view.fields([UNDONE, NOT_UNDONE, RESTORED])
    return EffectsLeft(view).cleanup() if undone == "false" or any(others) else None


def read_cancellation(view: RunView, halt: Halt) -> Cancellation:
    times, unconfirmed = _read_log(view)
    effects, ended = EffectsLeft(view), "ended" in times
    effects.groups["unconfirmed"] = unconfirmed
    safe = "no step that must not be repeated has left an effect" if ended else "it has not ended yet"
    counted = ("stopped", "never_started", "unconfirmed", "committed", "unknown", "undone", "left")
    return Cancellation(
        by=halt.by,
        reason=halt.reason,
        requested_at=times.get("cancel"),
        seen_at=times.get("seen", times.get("ended")),
        ended_at=times.get("ended"),
        stopped=effects.listed("stopped"),
        unconfirmed=effects.listed("unconfirmed"),
        cleanup=effects.cleanup("not requested" if not halt.compensate else None if ended else "under way"),
        committed=effects.listed("committed"),
        unknown=effects.listed("unknown"),
        counts={name: len(effects.groups[name]) for name in counted},
        safe_to_rerun=ended and effects.risk is None,
        why=effects.risk or safe,
    )


def _read_log(view: RunView) -> tuple[dict[str, float], set[str]]:
    """Returns the times of the request, the next move and the end, and the unconfirmed stops."""
    times: dict[str, float] = {}
    unconfirmed: set[str] = set()
    candidates = view.events(mentioning=CancelEvent.NAME)
    request = next((event for event in candidates if event.event == CancelEvent.NAME), None)
    for event in view.events(request.write) if request else ():
        if event.event in (CancelEvent.NAME, EndedEvent.NAME):
            times.setdefault(event.event, event.time / 1000)
        elif event.event == LateEvent.NAME:
            unconfirmed.discard(event.operation)
        elif ">" in event.event:
            times.setdefault("seen", event.time / 1000)
            if event.decode(MoveEvent).interrupted:
                unconfirmed.add(event.operation)
    return times, unconfirmed


def _fate(op: Operation) -> str | None:
    """Whether a step has had its effect: `committed`, `unknown`, or None if it has not."""
    if not op.attempt:
        return None
    if op.state == SUCCEEDED or (op.effect and op.effect.status == "committed"):
        return "committed"
    return "unknown" if op.maybe_applied or op.state == RUNNING else None
