"""What a person needs to judge a step: its node's name and description, its inputs, and when it was sent."""

import os
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, TypedDict

import msgspec

from chordal.history.attempts import AttemptTracker
from chordal.history.files import OperationFiles
from chordal.history.labels import label_of
from chordal.history.view import RunView
from chordal.history.view_snapshot import transaction_over
from chordal.rules.graph_index import OperationRef
from chordal.web.run_page import previews
from chordal_shared.errors import NotFound
from chordal_shared.model.records import Operation

_MOST_VALUES = 50


class StepDetails(TypedDict):
    name: str | None
    description: str | None
    inputs: dict[str, str]
    """As `previews` gives them. Empty until the step has started."""
    target: str | None
    """What its effect acts on, if the step says."""
    sent: float | None
    """When the latest attempt that may have had an effect began, in seconds since 1970."""


def details_of(view: RunView, names: Sequence[str]) -> dict[str, StepDetails]:
    """By operation. The run's log is read once for them all."""
    refs = [locate(view, name) for name in names]
    ops = [msgspec.json.decode(text or "{}", type=Operation) for text in view.fields(names)]
    sent = _starts(view, [name for name, op in zip(names, ops, strict=True) if op.effect and not op.reused])
    reader = OperationFiles(transaction_over(view))
    details = {}
    for ref, op in zip(refs, ops, strict=True):
        label = label_of(view, ref)
        details[ref.id] = StepDetails(
            name=label.name,
            description=label.description,
            inputs=_inputs(view, reader, ref, op),
            target=op.effect.target if op.effect else None,
            sent=sent.get(ref.id),
        )
    return details


def locate(view: RunView, name: str) -> OperationRef:
    """Raises `NotFound` if the id fits no node."""
    if (ref := view.sparse_program.find(name)) is None:
        raise NotFound(f"there is no operation {name!r} in run {view.id!r}")
    return ref


def _inputs(view: RunView, reader: OperationFiles, ref: OperationRef, op: Operation) -> dict[str, str]:
    """A step's record does not keep its inputs, so they are worked out again as they were for the step."""
    if op.sub_call:
        return previews(op.sub_call.inputs)
    if op.received is None and op.attempt and not view.erased and (given := reader.inputs(ref, op)):
        return _previews_of(given)
    return previews(op.received or ({"item": op.item} if op.item else None))


def _previews_of(given: Mapping[str, Any]) -> dict[str, str]:
    some = islice(given.items(), _MOST_VALUES)
    return previews({name: msgspec.Raw(msgspec.json.encode(value)) for name, value in some})


def _starts(view: RunView, names: Sequence[str]) -> dict[str, float]:
    if not names:
        return {}
    wanted, tracker = set(names), AttemptTracker()
    shared = os.path.commonprefix(names)  # noqa: RUF071
    lines = (line for line in view.events(mentioning=shared) if line.operation in wanted)
    ended = {attempt.start.operation: attempt.start for attempt in tracker.ended_by(lines)}
    return {name: start.time / 1000 for name, start in (ended | tracker.running).items()}
