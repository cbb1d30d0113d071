"""The record of a cancelled run: what was stopped, what was left behind, and whether to run it again."""

from collections import defaultdict

import msgspec

from chordal.history import event_log
from chordal.history.view import RunView
from chordal.rules.digests import rounds_of
from chordal.rules.graph.progress import RESTORED, UNDONE
from chordal.rules.graph_index import CALL, UNDO, OperationRef, stable_id
from chordal.rules.operations import left_in_place
from chordal_shared.model.lifecycle import CANCELLED, COMPENSATED, FAILED, RUNNING, SUCCEEDED
from chordal_shared.model.prior_results import PAST, PriorResult
from chordal_shared.model.records import ERRORS, Error, Halt, Operation, is_operation

_LEFT_IN_PLACE = ("CH-4104", "CH-4108", "HX-4110")
_MOST_LISTED = 100


class Cleanup(msgspec.Struct, frozen=True):
    """`outcome` is `not requested`, `under way`, `complete` or `incomplete`."""

    outcome: str
    undone: list[str]
    failed: list[str]
    """The compensators that failed."""
    left: list[str] = []
    """What a compensator covers and has not undone, whichever member of the family did it."""


class Cancellation(msgspec.Struct, frozen=True):
    """Times are in seconds since 1970. Each list has at most a hundred operations; `counts` is exact."""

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


class Effects:
    """A run's operations, sorted by what they have left behind, with what it inherited and did not reach."""

    def __init__(self, view: RunView) -> None:
        self.groups: dict[str, set[str]] = defaultdict(set)
        self._program = view.program
        self._ops: dict[str, Operation] = {}
        self._marks: dict[str, str] = {}
        pasts, errors = {}, []
        for field, text in view.all_fields():
            if is_operation(field):
                self._ops[field] = msgspec.json.decode(text, type=Operation)
            elif field.startswith(PAST):
                pasts[field.removeprefix(PAST)] = msgspec.json.decode(text, type=PriorResult)
            elif field.startswith(ERRORS + ":"):
                errors.append(msgspec.json.decode(text, type=Error))
            elif field in (UNDONE, left_in_place.NOT_UNDONE, RESTORED):
                self._marks[field] = text
        for operation, op in self._ops.items():
            self._sort(self._program.locate(operation), op)
        # Each operation under its stable id, as of the last attempt of its loops and subworkflows.
        tried = {
            stable_id(name): name for name in sorted(self._ops, key=rounds_of) if self._ops[name].attempt
        }
        for name, past in pasts.items():
            self._sort_inherited(name, past, tried)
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
        """For a run that has finished undoing, unless `outcome` says otherwise."""
        is_marked = self._marks.get(UNDONE) == "false" or bool(self._marks.keys() - {UNDONE})
        outcome = outcome or ("incomplete" if is_marked or self.groups["left"] else "complete")
        return Cleanup(outcome, self.listed("undone"), self.listed("failed"), self.listed("left"))

    def _sort(self, at: OperationRef, op: Operation) -> None:
        groups, node = self.groups, at.node
        is_step = op.effect if op.sub_call else node.impl and node.type not in ("transform", "human")
        if op.state == CANCELLED:
            groups["stopped" if op.attempt else "never_started"].add(at.id)
        if UNDO in at.id:
            if op.state == FAILED and op.sub_call is None:
                groups["failed"].add(at.id)
        elif op.attempt and op.state == COMPENSATED:
            groups["undone"].add(at.id)
        elif is_step and (fate := _fate(op)) and not self._is_undone(self._step_of(at.id)):
            groups[fate].add(at.id)
            if op.effect or not node.idempotent:
                groups["at_risk"].add(at.id)

    def _sort_inherited(self, name: str, past: PriorResult, tried: dict[str, str]) -> None:
        effect = past.effect or past.applied
        if effect is None or UNDO in name:
            return
        own, step = self._ops.get(tried.get(name, "")), tried.get(name.partition(CALL)[0])
        is_settled_here = own and (
            own.state == COMPENSATED
            or _fate(own)
            or (past.effect and own.effect and own.effect.is_proven_absent)
        )
        if not is_settled_here and not (step and self._is_undone(step, has_effect=past.effect is not None)):
            self.groups["committed" if effect.doubt in (None, "unusable") else "unknown"].add(name)
            if effect.contract or effect.doubt == "late":
                self.groups["at_risk"].add(name)

    def _step_of(self, operation: str) -> str:
        while call := self._ops[operation].sub_call:
            operation = call.caller
        return operation

    def _is_undone(self, step: str, *, has_effect: bool = False) -> bool:
        """Whether it was compensated, itself or with a loop or subworkflow that it is in."""
        at, op = self._program.locate(step), self._ops[step]
        if not any(self._ops[place.id].state == COMPENSATED for place in left_in_place.covers_of(at)):
            return False
        return (
            not (has_effect or op.effect or op.committed_call)
            or left_in_place.hidden_by(at, self._ops) is None
        )

    def _left_by(self, error: Error) -> str | None:
        """A compensator's error is about the operation that it was to undo."""
        if error.failure.code not in _LEFT_IN_PLACE:
            return None
        name = error.operation if error.failure.code == "CH-4104" else error.operation.rpartition(UNDO)[0]
        # An error with no attempt is about an inherited effect, which was not reached.
        is_undone = error.attempt and name in self._ops and self._is_undone(self._step_of(name))
        return None if is_undone else name


def read_cleanup(view: RunView) -> Cleanup | None:
    """For a failed run: its clean-up, if that was incomplete."""
    undone, *others = view.fields([UNDONE, left_in_place.NOT_UNDONE, RESTORED])
    return Effects(view).cleanup() if undone == "false" or any(others) else None


def read_cancellation(view: RunView, halt: Halt) -> Cancellation:
    times, unconfirmed = _read_log(view)
    effects, ended = Effects(view), "ended" in times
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
    times: dict[str, float] = {}
    unconfirmed: set[str] = set()
    for entry in view.log():
        for event in event_log.events_of(entry) if times or '"cancel"' in entry else ():
            if event.get("event") in ("cancel", "ended"):
                times.setdefault(event["event"], event["time"])
            elif times and "to" in event:
                times.setdefault("seen", event["time"])
            if "to" in event and event.get("interrupted"):
                unconfirmed.add(event["operation"])
            elif event.get("event") == "late":
                unconfirmed.discard(event["operation"])
    return times, unconfirmed


def _fate(op: Operation) -> str | None:
    if not op.attempt:
        return None
    if op.state == SUCCEEDED or (op.effect and op.effect.status == "committed"):
        return "committed"
    return "unknown" if op.maybe_applied or op.state == RUNNING else None
