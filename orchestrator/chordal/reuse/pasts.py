"""Adds what one member of a family did to what it had inherited."""

import re
from collections.abc import Iterator
from functools import cache

import msgspec
from msgspec.structs import replace

from chordal.rules.claims import node_of
from chordal.rules.inheritance import question_of
from chordal.rules.loops import members_of
from chordal.rules.places import CALL, Frame, Place, Shape, stable_id
from chordal.rules.requests import (
    digest_of,
    is_answered_from_outside,
    item_places,
    request_digest,
    request_likeness,
)
from chordal.runs.view import RunView
from chordal_shared.models.heritage import BEFORE, PAST, Past, PastEffect, Success
from chordal_shared.models.lifecycle import COMPENSATED, FAILED, SUCCEEDED
from chordal_shared.models.records import Operation, is_operation

_decode_operation = msgspec.json.Decoder(Operation).decode
_decode_past = msgspec.json.Decoder(Past).decode


class Member:
    """An ended run, read whole. `pasts` is what the next member inherits, by `stable_id`."""

    def __init__(self, view: RunView) -> None:
        self._view = view
        self.pasts: dict[str, Past] = {}
        self._ops: dict[str, Operation] = {}
        self._eras: dict[str, int] = {}
        self._generations: dict[str, int] = {}
        for field, text in view.all_fields():
            if is_operation(field):
                self._ops[field] = _decode_operation(text)
            elif field.startswith(PAST):
                self.pasts[field.removeprefix(PAST)] = _decode_past(text)
            elif field.startswith(BEFORE):
                self._eras[field.removeprefix(BEFORE)] = int(text)
        locate = view.program.locate
        attempted = sorted((name for name, op in self._ops.items() if op.attempt), key=_rounds)
        self._attempted = [(locate(name), self._ops[name]) for name in attempted]
        for at, op in self._attempted:
            if at.node.impl or op.sub_call or is_answered_from_outside(at.node):
                self._add(at, op)
        self.pasts.update(
            {name: replace(p, may_renew=False) for name, p in self.pasts.items() if p.may_renew}
        )
        self._apply_compensations()
        self._keep_replaced_failures()

    def doubt(self, run: str, operation: str) -> None:
        """For an operation whose receipt came after `run` had given it up."""
        name, op = stable_id(operation), self._ops.get(operation)
        past = self.pasts.get(name) or Past()
        if past.effect is None:
            at = self._view.program.locate(operation) if op and op.inputs_digest else None
            effect = self._effect(at, op) if at and op else PastEffect(run, "", None, "")
            self.pasts[name] = replace(past, effect=replace(effect, run=run, doubt="late"))

    def _add(self, at: Place, op: Operation) -> None:
        name = stable_id(at.id)
        past = self.pasts.get(name) or Past()
        is_later_round = name in self._generations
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
        if op.reused in (None, "cache") and not untouched:
            past = self._after_attempts(at, op, replace(past, effect=None, failure=None))
        self.pasts[name] = past

    def _after_attempts(self, at: Place, op: Operation, past: Past) -> Past:
        effect = op.effect
        if op.state in (SUCCEEDED, COMPENSATED):
            if effect is not None or (at.node.compensators and at.node.type != "human" and at.node.impl):
                return replace(past, used=True, effect=self._effect(at, op))
            # The loser of a race is left out, so that the winner wins again.
            won = () if op.withheld else (Success(self._view.id, self._question(at, op), op.outputs),)
            return replace(past, used=True, successes=(*won, *past.successes))
        if effect is not None and not effect.is_proven_absent:
            if effect.contract.repeatable:
                return replace(past, used=True)
            lacks_result = effect.status == "committed"
            made = replace(self._effect(at, op), doubt="unusable" if lacks_result else "failed")
            return replace(past, used=True, effect=made)
        if effect is None and (past.used or op.maybe_applied or op.alone or op.losses):
            return replace(past, used=True)
        tried = request_of(at, op) if op.inputs_digest else past.tried
        return replace(past, generation=op.generation + 1, used=False, tried=tried)

    def _effect(self, at: Place, op: Operation) -> PastEffect:
        step = next((place.node.impl for place in at.outwards() if place.node.impl), "")
        return PastEffect(
            run=self._view.id,
            step=request_digest(node_of(at, op), at.frame.shape.graph),
            inputs=op.inputs_digest,
            impl=step,
            items=self._items(at),
            outputs=op.outputs,
            contract=op.effect.contract if op.effect else None,
            target=op.effect.target if op.effect else None,
        )

    def _question(self, at: Place, op: Operation) -> str:
        node, graph, before = at.node, at.frame.shape.graph, self._eras.get(at.id, 0)
        if node.type == "human":
            return question_of(
                node, graph, digest_of(self._view.values(op.received)), self._items(at), before
            )
        return question_of(node, graph, op.inputs_digest, (), before)

    def _items(self, at: Place) -> tuple[str, ...]:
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
        # True if it was undone, and False if it may have been. An operation's last round to act counts.
        fates: dict[str, bool | None] = {}
        for at, op in self._attempted:
            if op.sub_call is None and not (_did_nothing(op) and fates.get(stable_id(at.id)) is not None):
                actions = [place.id for place in at.outwards() if place.id in begun]
                is_compensator = any(place.frame.kind == "undo" for place in at.outwards())
                undone = is_compensator or any(self._ops[name].state == COMPENSATED for name in actions)
                fates[stable_id(at.id)] = undone if actions else None
        for name, past in self.pasts.items():
            if (fate := fates.get(name.partition(CALL)[0])) is not None:
                left = None if fate or past.effect is None else replace(past.effect, doubt="partly undone")
                rise = past.used or past.effect is not None
                self.pasts[name] = Past(
                    past.generation + rise, past.fence, past.undone + 1, renewed=past.renewed, effect=left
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
            past = self.pasts.get(name) or Past()
            others = (
                _members_after(frame, at) if frame.kind == "iteration" else fallbacks(frame.shape, at.node.id)
            )
            replaced = any(stable_id(frame.prefix + other) in with_effects for other in others)
            if replaced and op.failure and past.effect is None:
                self.pasts[name] = replace(past, failure=past.failure or (self._view.id, op.failure))
            else:
                self.pasts[name] = replace(past, failure=None)


def holders_of(operation: str) -> Iterator[str]:
    """The operation, and each loop, subworkflow or step that it is inside."""
    yield from (operation[: found.start()] for found in re.finditer(r"\[\d+\]/|:\w+/|/", operation))
    yield operation


def _did_nothing(op: Operation) -> bool:
    if op.state in (SUCCEEDED, COMPENSATED):
        return False
    return op.effect.is_proven_absent if op.effect else not (op.maybe_applied or op.alone or op.losses)


def request_of(at: Place, op: Operation) -> str:
    return request_likeness(request_digest(node_of(at, op), at.frame.shape.graph), op.inputs_digest)


def _rounds(operation: str) -> list[int]:
    """Sorts the attempts of the loops and subworkflows round an operation into the order that they ran in."""
    parts = operation.split("/") if "#" in operation else ()
    return [int(found[1]) if (found := re.search(r"#(\d+)", part)) else 1 for part in parts]


def _members_after(frame: Frame, failed: Place) -> list[str]:
    """Where an item's failure fails its loop, the handlers have not taken its place."""
    loop = frame.owner.node.loop if frame.owner else None
    assert loop is not None
    members = members_of(frame.nodes, loop)
    return [] if loop.on_item_failure == "fail" else members[members.index(failed.node.id) + 1 :]


def _fallbacks(shape: Shape, node_id: str) -> set[str]:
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
