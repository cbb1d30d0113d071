"""Adds what one member of a family did to what it had inherited."""

from functools import cache
from typing import Literal

import msgspec
from msgspec.structs import replace

from chordal.history.event_log import decode_entry
from chordal.history.view import RunView
from chordal.reuse.dry_run import DryRun
from chordal.reuse.files import NamedFiles
from chordal.reuse.prior_calls import is_plain_call, keep_answers, request_of
from chordal.rules.attempts.claims import node_of
from chordal.rules.digests import (
    digest_of,
    holders_of,
    is_answered_from_outside,
    item_places,
    request_digest,
    rounds_of,
)
from chordal.rules.graph.loops import members_of
from chordal.rules.graph_index import CALL, Frame, GraphIndex, OperationRef, Program, stable_id
from chordal.rules.operations import left_in_place
from chordal.rules.operations.invalidation import repeated_by_cache
from chordal.rules.reuse.inheritance import question_of
from chordal_shared.model.lifecycle import COMPENSATED, FAILED, SKIPPED, SUCCEEDED
from chordal_shared.model.prior_results import PASSED_OVER, PAST, PriorEffect, PriorResult, Success
from chordal_shared.model.records import Halt, Operation, halt_field, is_operation
from chordal_shared.settings import Settings

_decode_operation = msgspec.json.Decoder(Operation).decode
_decode_past = msgspec.json.Decoder(PriorResult).decode


class Member:
    """An ended run, read whole. `pasts` is what the next member inherits, by `stable_id`."""

    def __init__(self, view: RunView) -> None:
        self._view = view
        self.pasts: dict[str, PriorResult] = {}
        self._ops: dict[str, Operation] = {}
        self._generations: dict[str, int] = {}
        self._texts = dict(view.all_fields())
        for field, text in self._texts.items():
            if is_operation(field):
                self._ops[field] = _decode_operation(text)
            elif field.startswith(PAST):
                self.pasts[field.removeprefix(PAST)] = _decode_past(text)
        locate = view.program.locate
        attempted = sorted((name for name, op in self._ops.items() if op.attempt), key=rounds_of)
        self._attempted = [(locate(name), self._ops[name]) for name in attempted]
        halt = view.get(halt_field(""), Halt)
        self._ended_in_conflict = halt is not None and halt.kind == "conflict"
        self._ended_at = self._read_endings()
        self._forget_what_was_passed_over()
        for at, op in self._attempted:
            if not is_plain_call(op) and (at.node.impl or op.sub_call or is_answered_from_outside(at.node)):
                self._add(at, op)
        for name, past in self.pasts.items():
            if past.may_renew or past.rerun or past.changed:
                self.pasts[name] = replace(past, may_renew=False, rerun=False, changed=None)
        calls = (name for name in self._ended_at if CALL in name and name in self._ops)
        keep_answers(self.pasts, view.id, ((locate(name), self._ops[name]) for name in calls), self._texts)
        self._apply_compensations()
        self._keep_replaced_failures()

    def forget_changed_files(self, settings: Settings, now: float) -> None:
        """Drops the results whose files have changed since. `now` is the time on the ledger's clock."""
        ended = DryRun(self._view.head, self._view.program, settings, self._view.blob)
        ended.texts = self._texts
        steps = [(at, op) for at, op in self._attempted if at.node.impl or at.node.type == "human"]
        NamedFiles(self._view.id, ended, now).forget_stale(self.pasts, steps, self._ended_at)

    def doubt(self, run: str, operation: str) -> None:
        """For an operation whose receipt came after `run` had given it up."""
        name, op = stable_id(operation), self._ops.get(operation)
        past = self.pasts.get(name) or PriorResult()
        if past.effect is None:
            at = self._view.program.locate(operation) if op and op.inputs_digest else None
            effect = self._effect(at, op) if at and op else PriorEffect(run, "", None, "")
            self.pasts[name] = replace(past, effect=replace(effect, run=run, doubt="late"))

    def _read_endings(self) -> dict[str, float]:
        """When each operation last changed state, in that order. A late report changes none."""
        times: dict[str, float] = {}
        for milliseconds, _, _, events in map(decode_entry, self._view.log()):
            for operation, what, *_ in events:
                if ">" in what or what.startswith("call-"):
                    times.pop(operation, None)
                    times[operation] = milliseconds / 1000
        return times

    def _forget_what_was_passed_over(self) -> None:
        """Another branch may have written the same files. What the run was stopped short of is kept."""
        if not self.pasts:
            return
        tried = {stable_id(at.id) for at, _ in self._attempted}
        closed = {stable_id(name) for name, op in self._ops.items() if op.state in (SUCCEEDED, SKIPPED)}
        closed |= {stable_id(f.removeprefix(PASSED_OVER)) for f in self._texts if f.startswith(PASSED_OVER)}
        for name, past in self.pasts.items():
            if past.successes and name not in tried and CALL not in name:
                at = place_in(self._view.program, name)
                if at is None or not (
                    is_answered_from_outside(at.node) or closed.isdisjoint(holders_of(name))
                ):
                    self.pasts[name] = replace(past, successes=(), files=())

    def _add(self, at: OperationRef, op: Operation) -> None:
        name = stable_id(at.id)
        past = self.pasts.get(name) or PriorResult()
        is_later_round = name in self._generations
        is_new = op.reused in (None, "cache") and not repeated_by_cache(past, op)
        if is_new and at.node.type != "human":
            past = replace(past, successes=self._still_good(op, past), files=())
        if past.may_renew and op.generation > self._generations.get(name, past.generation):
            past = replace(past, renewed=past.renewed + 1, keyed=None, used=False)
        # Rounds share a key, so one that did nothing cannot free it of what another did.
        self._generations[name] = max(self._generations.get(name, past.generation), op.generation)
        past = replace(past, fence=max(past.fence, op.fence), generation=self._generations[name])
        if is_later_round and _did_nothing(op) and (past.used or past.effect):
            self.pasts[name] = past
            return
        if op.keyed and (op.state in (SUCCEEDED, COMPENSATED) or op.maybe_applied):
            past = replace(past, keyed=(self._view.id, request_of(at, op)))
        # An attempt with no intent of its own, such as one refused as a conflict, changes no effect.
        untouched = past.effect is not None and op.effect is None and op.attempt == 1
        if past.effect and past.effect.doubt == "partly undone" and op.effect and op.attempt == 1:
            untouched = op.effect.status == "failed"  # Giving it up does not say whether it was undone.
        if is_new and not untouched:
            past = self._after_attempts(at, op, replace(past, effect=None, failure=None))
        self.pasts[name] = past

    def _after_attempts(self, at: OperationRef, op: Operation, past: PriorResult) -> PriorResult:
        effect = op.effect
        if op.state in (SUCCEEDED, COMPENSATED):
            if effect is not None or (at.node.compensators and at.node.type != "human" and at.node.impl):
                return replace(past, used=True, effect=self._effect(at, op), applied=None)
            past = self._maybe_applied(at, op, past)
            # The loser of a race is left out, so that the winner wins again.
            if op.withheld or not (is_answered_from_outside(at.node) or self._is_of_last_round(at)):
                return past
            result = Success(self._view.id, self._question(at, op), op.outputs, op.cached_by)
            return replace(past, successes=(result, *past.successes))
        if effect is not None and not effect.is_proven_absent:
            if effect.contract.repeatable:
                return self._maybe_applied(at, op, past)
            lacks_result = effect.status == "committed"
            made = replace(self._effect(at, op), doubt="unusable" if lacks_result else "failed")
            return replace(past, used=True, effect=made)
        if effect is None and op.maybe_applied:
            return self._maybe_applied(at, op, past)
        if effect is None and (past.used or op.alone or op.losses):
            return replace(past, used=True)
        tried = request_of(at, op) if op.inputs_digest else past.tried
        return replace(past, generation=op.generation + 1, used=False, tried=tried)

    def _still_good(self, op: Operation, past: PriorResult) -> tuple[Success, ...]:
        """The earlier results of a step that has run again, and so may have overwritten what they left.

        Plain values outlive a conflict: a fork back needs the very ones that the effects were made from.
        """
        if past.files or not self._ended_in_conflict:
            return ()
        return tuple(each for each in past.successes if each.outputs and each.outputs != op.outputs)

    def _maybe_applied(self, at: OperationRef, op: Operation, past: PriorResult) -> PriorResult:
        if op.effect is None and not (left_in_place.covers_of(at) and left_in_place.may_have_effect(at, op)):
            return replace(past, used=True)
        doubt: Literal["failed"] | None = None if op.state in (SUCCEEDED, COMPENSATED) else "failed"
        return replace(past, used=True, applied=replace(self._effect(at, op), outputs=None, doubt=doubt))

    def _is_of_last_round(self, at: OperationRef) -> bool:
        """Whether no loop or subworkflow round it was tried again, which would have redone earlier steps."""
        frames = (place.frame for place in at.outwards() if place.frame.kind in ("graph", "iteration"))
        return all(f.owner is None or f.stem == f.owner.stem(self._ops[f.owner.id]) for f in frames)

    def _effect(self, at: OperationRef, op: Operation) -> PriorEffect:
        step = next((place.node.impl for place in at.outwards() if place.node.impl), "")
        return PriorEffect(
            run=self._view.id,
            step=request_digest(node_of(at, op), at.frame.graph_index.graph),
            inputs=op.inputs_digest,
            impl=step,
            items=self._items(self._step_of(at, op)),
            outputs=op.outputs,
            contract=op.effect.contract if op.effect else None,
            target=op.effect.target if op.effect else None,
            covered=bool(left_in_place.covers_of(at)),
        )

    def _step_of(self, at: OperationRef, op: Operation) -> OperationRef:
        """A call's own id does not say in which round of a retried loop or subworkflow it was made."""
        while op.sub_call:
            at, op = self._view.program.locate(op.sub_call.caller), self._ops[op.sub_call.caller]
        return at

    def _question(self, at: OperationRef, op: Operation) -> str:
        node, graph = at.node, at.frame.graph_index.graph
        if node.type == "human":
            return question_of(node, graph, digest_of(self._view.values(op.received)), self._items(at))
        return question_of(node, graph, op.inputs_digest, ())

    def _items(self, at: OperationRef) -> tuple[str, ...]:
        bodies = (self._ops.get(body.id) for body in item_places(at))
        return tuple(digest_of(self._view.value(body.item)) if body and body.item else "" for body in bodies)

    def _apply_compensations(self) -> None:
        begun = {
            place.frame.stem
            for at, op in self._attempted
            if op.state == SUCCEEDED or op.maybe_applied
            for place in at.outwards()
            if place.frame.kind == "undo"
        }
        if not begun:
            return
        with_effects = {name.partition(CALL)[0] for name, past in self.pasts.items() if past.effect}
        # True if it was undone, and False if it may have been. An operation's last round to act counts.
        fates: dict[str, bool | None] = {}
        for at, op in self._attempted:
            if op.sub_call is None and not (_did_nothing(op) and fates.get(stable_id(at.id)) is not None):
                actions = [place.id for place in at.outwards() if place.id in begun]
                is_compensator = any(place.frame.kind == "undo" for place in at.outwards())
                undone = is_compensator or any(self._ops[name].state == COMPENSATED for name in actions)
                if undone and not is_compensator and stable_id(at.id) in with_effects:
                    undone = left_in_place.hidden_by(at, self._ops) is None
                fates[stable_id(at.id)] = undone if actions else None
        for name, past in self.pasts.items():
            if (fate := fates.get(name.partition(CALL)[0])) is not None:
                left = None if fate or past.effect is None else replace(past.effect, doubt="partly undone")
                # One in doubt keeps the key that a person can look up, until they resolve it as absent.
                rise = left is None and (past.used or past.effect is not None)
                self.pasts[name] = PriorResult(
                    past.generation + rise,
                    past.fence,
                    past.undone + 1,
                    renewed=past.renewed,
                    effect=left,
                    applied=None if fate else past.applied,
                    successes=past.successes if CALL in name and not fate else (),
                )

    def _keep_replaced_failures(self) -> None:
        """If a handler paid by cheque when the transfer failed, the transfer must not be tried again."""
        handled = [(at, op) for at, op in self._attempted if op.state == FAILED and at.node.handlers]
        if not handled:
            return
        with_effects = {part for name, past in self.pasts.items() if past.effect for part in holders_of(name)}
        fallbacks = cache(_fallbacks)
        for at, op in handled:
            name, frame = stable_id(at.id), at.frame
            past = self.pasts.get(name) or PriorResult()
            others = (
                _members_after(frame, at)
                if frame.kind == "iteration"
                else fallbacks(frame.graph_index, at.node.id)
            )
            replaced = any(stable_id(frame.prefix + other) in with_effects for other in others)
            if replaced and op.failure and past.effect is None:
                self.pasts[name] = replace(past, failure=past.failure or (self._view.id, op.failure))
            else:
                self.pasts[name] = replace(past, failure=None)


def place_in(program: Program, operation: str) -> OperationRef | None:
    """None if no run of the plan could have the operation."""
    try:
        at = program.locate(operation)
    except (LookupError, ValueError):
        return None
    for place in at.outwards():
        frame = place.frame
        if frame.kind == "graph" and not place.node.flows:
            return None
        if frame.kind == "iteration" and frame.owner and frame.owner.node.id not in place.node.owners:
            return None
    return at


def _did_nothing(op: Operation) -> bool:
    if op.state in (SUCCEEDED, COMPENSATED):
        return False
    return op.effect.is_proven_absent if op.effect else not (op.maybe_applied or op.alone or op.losses)


def _members_after(frame: Frame, failed: OperationRef) -> list[str]:
    """Where an item's failure fails its loop, the handlers have not taken its place."""
    loop = frame.owner.node.loop if frame.owner else None
    assert loop is not None
    members = members_of(frame.nodes, loop)
    return [] if loop.on_item_failure == "fail" else members[members.index(failed.node.id) + 1 :]


def _fallbacks(shape: GraphIndex, node_id: str) -> set[str]:
    """The nodes that only its failure leads to."""
    nodes = shape.graph.nodes
    handlers = {route.target for route in nodes[node_id].handlers}

    def onward(starts: set[str]) -> set[str]:
        waiting = list(starts)
        for name in waiting:
            found = set(nodes[name].targets) - starts
            waiting += found
            starts |= found
        return starts

    return onward(set(handlers)) - onward(set(nodes[node_id].targets) - handlers)
