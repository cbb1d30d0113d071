"""What a card says besides its question or its effect: what an answer would lead to, and who answered."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw

from chordal.history import event_log
from chordal.history.view import RunView
from chordal.rules.effects.reconciliation import is_unsettled
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import loop_with_body
from chordal.web.run_page import previews
from chordal_shared.errors import NotFound
from chordal_shared.model.events import DecisionEvent, ResolutionEvent
from chordal_shared.model.lifecycle import RUNNING
from chordal_shared.model.plan import Loop
from chordal_shared.model.records import Halt, Operation


def answer(view: RunView, name: str, attempt: int | None) -> dict[str, Any]:
    """Whether a question, or the effect of an `attempt`, is still open. If not, what a person said of it."""
    op = view.get(name, Operation) or Operation()
    if attempt is None:
        is_open = op.state == RUNNING and op.waiting == "person"
    else:
        is_open = op.effect is not None and op.effect.attempt == attempt and is_unsettled(op)
    if is_open:
        return {"open": True}
    said: dict[str, Any] = {}
    kind = DecisionEvent.NAME if attempt is None else ResolutionEvent.NAME
    for line in view.events(mentioning=name):
        if (line.operation, line.event) == (name, kind) and attempt in (None, line.attempt):
            said = event_log.describe(line)
    given = said.get("outputs")
    stored = (
        {port: Raw(msgspec.json.encode(value)) for port, value in given.items()}
        if isinstance(given, dict)
        else {}
    )
    return {
        "open": False,
        "state": op.visible_state,
        "outputs": previews(stored),
        **{field: said.get(field) for field in ("by", "time", "resolution", "reason")},
    }


def consequences(view: RunView, name: str) -> dict[str, str]:
    """What follows from each resolution of an effect, as the run stands now."""
    if (ref := view.sparse_program.find(name)) is None:
        raise NotFound(f"run {view.id!r} has no operation {name!r}")
    op = view.get(name, Operation) or Operation()
    failing = " ".join(_after_failure(ref))
    if _is_stopping(view, ref):
        failing = "Its loop or its run is already stopping."
        absent = f"It is not sent again. {failing} To send it, resume the run once it has ended."
    elif ref.scope.kind == "call":
        absent = failing
    elif op.effect is None or op.effect.cause is None:
        absent = "It is sent again, so be sure that the first request can no longer land."
    elif ref.node.retry or ref.node.timeout:
        absent = f"It is sent again if its retry policy allows. If the step fails instead: {failing}"
    else:
        absent = f"It is not sent again, as it has no retry policy, so the step fails. {failing}"
    return {
        "committed": "The step succeeds with the outputs that you give, and is not run again.",
        "absent": absent,
        "failed": f"The step fails, and is recorded as possibly applied. {failing}",
    }


def _is_stopping(view: RunView, ref: OperationRef) -> bool:
    for each in ref.outwards():
        if each.scope.kind == "undo":
            break
        halt = view.get(each.scope.halt_field, Halt) if each.scope.halt_field else None
        if halt and (halt.kind != "item" or loop_with_body(each)):
            return True
    return False


def _after_failure(ref: OperationRef) -> Iterator[str]:
    """Follows a failure outwards, until something takes it or the run fails."""
    for each in ref.outwards():
        scope, loop = each.scope, loop_with_body(each)
        owner = scope.owner.node.id if scope.owner else None
        if scope.kind == "call":
            yield f"The step that made the call, {owner!r}, is given the error."
            return
        if scope.kind == "undo":
            yield f"What {owner!r} did is left as it is."
            return
        if loop and loop.on_item_failure != "fail":
            yield f"The loop {owner!r} {_going_on(loop)}."
            return
        if each.node.handlers and not loop:
            handlers = " or ".join(repr(route.target) for route in each.node.handlers)
            yield f"The handler {handlers} may take over. If it does not, the failure spreads as usual."
            return
        if scope.kind == "iteration":
            yield f'The loop {owner!r} fails, and sends no more items, even those that "did not happen".'
        else:
            yield f"The subworkflow {owner!r} fails." if owner else "The whole run fails."


def _going_on(loop: Loop) -> str:
    if loop.on_item_failure == "break":
        return "ends early, and sends no more items"
    limit = f"more than {loop.max_failures} of them fail" if loop.max_failures else "they all fail"
    return f"goes on with its other items, unless {limit}"
