"""Reads what the run page shows. No answer grows with the run: each is folded, or is one page."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw

from chordal.history.item_counts import read_counts
from chordal.history.items import LoopItems
from chordal.history.status import SUMMARY_FIELDS, summarize
from chordal.history.view import RunView
from chordal.web.run_progress import errors_of
from chordal_shared.files.reference import MARK, replace_refs
from chordal_shared.model.fields import HALT, ITERATIONS_STARTED
from chordal_shared.model.lifecycle import PENDING, RUNNING, UNREACHED
from chordal_shared.model.operation_id import (
    attempt_id,
    loop_member_suffix,
)
from chordal_shared.model.plan import Loop
from chordal_shared.model.records import Halt, blob_digest

_MOST_ITERATIONS_COUNTED = 5000
_MOST_VALUES = 50
_LONGEST_VALUE = 4000


class _EffectState(msgspec.Struct, gc=False):
    held: str | None = None


class _OperationState(msgspec.Struct, gc=False):
    """The few stored fields of an `Operation` that colour its box. The others are not decoded."""

    state: str = PENDING
    shown: str | None = None
    attempt: int = 0
    waiting: str | None = None
    length: int | None = None
    effect: _EffectState | None = None

    @property
    def display_state(self) -> str:
        """Its state, but `HELD` or `WAITING` in place of a `RUNNING` that uses no worker."""
        if self.state == RUNNING:
            if self.effect and self.effect.held:
                return "HELD"
            return RUNNING if self.waiting in (None, "children", "calls") else "WAITING"
        return self.shown or (PENDING if self.state == UNREACHED else self.state)


_decode_states = msgspec.json.Decoder(list[_OperationState]).decode


def overview(view: RunView) -> dict[str, Any]:
    summary, head = summarize(view.fields(SUMMARY_FIELDS)), view.head
    submitted, ended = view.times()
    errors, more_errors = errors_of(view, summary)
    return {
        "run": view.id,
        "workflow": head.workflow,
        "outcome": summary.outcome,
        "cancelling": summary.cancelling,
        "failed_items": summary.failed_items,
        "by": head.by,
        "source": head.lineage and head.lineage.source,
        "evidence": view.evidence,
        "submitted": submitted,
        "ended": ended,
        "progress": summary.progress,
        "errors": errors,
        "more_errors": more_errors,
        "stopped_by": _stopped_by(view) if errors else None,
        "inputs": previews(head.inputs),
        "outputs": previews(summary.result.outputs if summary.result else None),
    }


def _stopped_by(view: RunView) -> str | None:
    """The innermost operation whose failure stopped the run. Errors before it may have been handled."""
    operation, scope = None, ""
    while (halt := view.get(HALT + scope, Halt)) and halt.operation not in (None, operation):
        operation = str(halt.operation)
        scope = attempt_id(operation, read_states(view, [operation])[0].attempt)
    return operation


def previews(stored: dict[str, Raw] | None) -> dict[str, str]:
    """Values as JSON text, which a browser would round if it were parsed. A large one is not fetched."""
    previews = {}
    for name, value in islice((stored or {}).items(), _MOST_VALUES):
        digest, text = blob_digest(value), with_files_named(str(value, "utf-8"))
        short = text[:_LONGEST_VALUE] + "…" * (len(text) > _LONGEST_VALUE)
        previews[name] = f"(a large value, {digest})" if digest else short
    return previews


def with_files_named(text: str) -> str:
    """JSON text in which each file and folder is only named. Its place may hold a password."""
    if MARK.decode() not in text:
        return text
    named = replace_refs(msgspec.json.decode(text), lambda ref: f"({ref.kind} {ref.name})")
    return msgspec.json.encode(named).decode()


def read_states(view: RunView, names: Sequence[str]) -> list[_OperationState]:
    return _decode_states(f"[{','.join([text or '{}' for text in view.fields(names)])}]")


def _count(view: RunView, names: Sequence[str]) -> Counter[str]:
    return Counter([op.display_state for op in read_states(view, names)])


def iterations(view: RunView, name: str, loop: Loop, op: _OperationState) -> dict[str, Any]:
    loop_attempt = attempt_id(name, op.attempt)
    started = view.get(ITERATIONS_STARTED + loop_attempt, int) or 0
    if started > _MOST_ITERATIONS_COUNTED and _counters_tell_all(view):
        ((done, failed, cancelled, under_way),) = read_counts(view, [loop_attempt])
        counts = +Counter(SUCCEEDED=done, FAILED=failed, CANCELLED=cancelled, RUNNING=under_way)
    else:
        size, name_of = _bodies(view, name, loop, started)
        counts = _count(view, list(map(name_of, range(size))))
    return {"total": op.length or started, "counts": counts}


def _bodies(view: RunView, name: str, loop: Loop, started: int) -> tuple[int, Callable[[int], str]]:
    """How many of a loop's items may have begun, and the id of each one's body."""
    ref = view.sparse_program.locate(name)
    items = LoopItems(view, ref)
    if view.erased and items.has_keys:  # The list that gives the keys is gone, but the ids are not.
        start, end = items.attempt_id + "[", loop_member_suffix(loop.body)
        ids = sorted(op for op, _ in view.all_fields() if op.startswith(start) and op.endswith(end))
        return len(ids), ids.__getitem__
    return len(
        items
    ) if loop.ordered_by and started else started, lambda index: items.prefix(index) + loop.body


def _counters_tell_all(view: RunView) -> bool:
    """No counter has a loop's held items, and Chordal 0.1.0, whose runs have no group, kept too few."""
    return bool(view.head.group) and not summarize(view.fields(SUMMARY_FIELDS)).progress.held
