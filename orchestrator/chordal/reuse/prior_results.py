"""Adds what one member of a family did to what it had inherited."""

from functools import cache

import msgspec
from msgspec.structs import replace

from chordal.history.files import OperationFiles
from chordal.history.view import RunView
from chordal.reuse.content import EarlierFiles, use_of
from chordal.reuse.effect_items import KeyLists
from chordal.reuse.files import NamedFiles
from chordal.reuse.memory_snapshot import MemorySnapshot
from chordal.reuse.prior_calls import is_plain_call, keep_answers, request_of, step_behind
from chordal.rules.attempts.claims import node_to_run
from chordal.rules.digests import digest_of, is_answered_from_outside, result_fingerprint, step_digest
from chordal.rules.graph.loops import members_of
from chordal.rules.graph_index import GraphIndex, OperationRef, Program, Scope
from chordal.rules.operations import left_in_place
from chordal.rules.operations.invalidation import first_to_make, repeated_by_cache
from chordal.rules.reuse.duplicates import item_digests
from chordal.rules.transaction import Transaction
from chordal_shared.model.fields import HALT, PASSED_OVER, PRIOR_RESULT, is_operation
from chordal_shared.model.lifecycle import COMPENSATED, FAILED, SKIPPED, SUCCEEDED
from chordal_shared.model.operation_id import (
    ancestry_of,
    attempt_order,
    is_call,
    is_in_compensator,
    stable_id,
    step_of,
)
from chordal_shared.model.prior_results import PriorEffect, PriorResult, Success
from chordal_shared.model.records import Halt, Operation
from chordal_shared.settings import Settings
from chordal_shared.steps.builtin import LIST_FILES

_decode_operation = msgspec.json.Decoder(Operation).decode
_decode_prior = msgspec.json.Decoder(PriorResult).decode


class PriorResultBuilder:
    """Reads an ended run whole. `priors` is what the next member inherits, by `stable_id`.

    A result is dropped if a path that it names has changed.
    `skew` is how far this host's clock is ahead of Redis's.
    """

    def __init__(self, view: RunView, settings: Settings, skew: float) -> None:
        self._view = view
        self.priors: dict[str, PriorResult] = {}
        self._ops: dict[str, Operation] = {}
        self._generations: dict[str, int] = {}
        self._texts = dict(view.all_fields())
        for field, text in self._texts.items():
            if is_operation(field):
                self._ops[field] = _decode_operation(text)
            elif field.startswith(PRIOR_RESULT):
                self.priors[field.removeprefix(PRIOR_RESULT)] = _decode_prior(text)
        self._tx = Transaction(MemorySnapshot(view.head, view.program, settings, self._texts, view.blob))
        self._tx.run.records.update(self._ops)
        locate = view.program.locate
        attempted = sorted((name for name, op in self._ops.items() if op.attempt), key=attempt_order)
        self._attempted = [(locate(name), self._ops[name]) for name in attempted]
        self._files = OperationFiles(self._tx)
        self.earlier_files = EarlierFiles(self._files, {stable_id(one[0].id): one for one in self._attempted})
        self.key_lists = KeyLists(self._tx, self._attempted)
        halt = view.get(HALT, Halt)
        self._ended_in_conflict = halt is not None and halt.kind == "conflict"
        self._ended_at = self._read_endings()
        self._forget_what_was_passed_over()
        for ref, op in self._attempted:
            if not is_plain_call(op) and (ref.node.impl or op.sub_call or is_answered_from_outside(ref.node)):
                self._add(ref, op)
        for name, prior in self.priors.items():
            if prior.may_renew or prior.rerun or prior.changed:
                self.priors[name] = replace(prior, may_renew=False, rerun=False, changed=None)
        calls = (name for name in self._ended_at if is_call(name) and name in self._ops)
        keep_answers(self.priors, view.id, map(locate, calls), self._ops, self._texts)
        self._apply_compensations()
        self._keep_replaced_failures()
        self._keep_standing_failures()
        steps = [(ref, op) for ref, op in self._attempted if ref.node.impl or ref.node.type == "human"]
        NamedFiles(view, self._tx, self._files, skew).forget_stale(self.priors, steps, self._ended_at)

    def add_late_receipt(self, run: str, operation: str) -> None:
        """Puts an effect in doubt, since its receipt came after `run` had given it up."""
        name, op = stable_id(operation), self._ops.get(operation)
        prior = self.priors.get(name) or PriorResult()
        if prior.effect is None:
            ref = self._view.program.locate(operation) if op and op.inputs_digest else None
            effect = self._effect(ref, op) if ref and op else PriorEffect(run, "", None, "")
            self.priors[name] = replace(prior, effect=replace(effect, run=run, doubt="late"))

    def _read_endings(self) -> dict[str, float]:
        """When each operation last changed state, in that order. A late report changes none."""
        times: dict[str, float] = {}
        for event in self._view.events():
            if event.is_move:
                times.pop(event.operation, None)
                times[event.operation] = event.time / 1000
        return times

    def _forget_what_was_passed_over(self) -> None:
        """Drops the results of branches that the run did not take: another may have written their files."""
        if not self.priors:
            return
        tried = {stable_id(ref.id) for ref, _ in self._attempted}
        closed = {stable_id(name) for name, op in self._ops.items() if op.state in (SUCCEEDED, SKIPPED)}
        closed |= {stable_id(f.removeprefix(PASSED_OVER)) for f in self._texts if f.startswith(PASSED_OVER)}
        for name, prior in self.priors.items():
            if prior.successes and name not in tried and not is_call(name):
                ref = reachable(self._view.program, name)
                if ref is None or not (
                    is_answered_from_outside(ref.node) or closed.isdisjoint(ancestry_of(name))
                ):
                    self.priors[name] = replace(prior, successes=(), files=())

    def _add(self, ref: OperationRef, op: Operation) -> None:
        """Adds what one operation did. A retried loop or subworkflow has several with one stable id."""
        name = stable_id(ref.id)
        prior = self.priors.get(name) or PriorResult()
        is_later_attempt = name in self._generations
        is_new = op.reused in (None, "cache") and not repeated_by_cache(prior, op)
        if is_new and ref.node.type != "human":
            prior = replace(prior, successes=self._still_good(op, prior), files=())
        if prior.may_renew and op.generation > self._generations.get(name, prior.generation):
            prior = replace(prior, times_renewed=prior.times_renewed + 1, key_use=None, key_sent=False)
        # These share a key, so one that did nothing cannot free it of what another did.
        self._generations[name] = max(self._generations.get(name, prior.generation), op.generation)
        prior = replace(prior, fence=max(prior.fence, op.fence), generation=self._generations[name])
        if is_later_attempt and _did_nothing(op) and (prior.key_sent or prior.effect):
            self.priors[name] = prior
            return
        if op.used_key and (op.state in (SUCCEEDED, COMPENSATED) or op.maybe_applied):
            prior = replace(prior, key_use=(self._view.id, request_of(ref, op)))
        # An attempt with no intent of its own, such as one refused as a conflict, changes no effect.
        untouched = prior.effect is not None and op.effect is None and op.attempt == 1
        if prior.effect and prior.effect.doubt == "partly undone" and op.effect and op.attempt == 1:
            untouched = op.effect.status == "failed"  # Giving it up does not say whether it was undone.
        if is_new and not untouched:
            prior = self._after_attempts(ref, op, replace(prior, effect=None, failure=None))
        self.priors[name] = prior

    def _after_attempts(self, ref: OperationRef, op: Operation, prior: PriorResult) -> PriorResult:
        """Adds the outcome of an operation that ran here. Its key changes only if nothing can have landed."""
        effect = op.effect
        if op.state in (SUCCEEDED, COMPENSATED):
            if effect is not None or (ref.node.compensators and ref.node.type != "human" and ref.node.impl):
                return replace(prior, key_sent=True, effect=self._effect(ref, op), applied=None)
            prior = self._maybe_applied(ref, op, prior)
            prior = self._note_files(ref, op, prior)
            if ref.node.impl == LIST_FILES:
                return prior
            # The loser of a race is left out, so that the winner wins again.
            if op.lost_race or not (is_answered_from_outside(ref.node) or self._is_of_last_attempt(ref)):
                return prior
            use = (
                "none" if is_answered_from_outside(ref.node) or op.sub_call else use_of(self._files, ref, op)
            )
            result = Success(self._view.id, self._fingerprint(ref, op), op.outputs, op.cached_by, use)
            return replace(prior, successes=(result, *prior.successes))
        if effect is not None and not effect.is_proven_absent:
            if effect.contract.repeatable:
                return self._maybe_applied(ref, op, prior)
            lacks_result = effect.status == "committed"
            made = replace(self._effect(ref, op), doubt="unusable" if lacks_result else "failed")
            return replace(prior, key_sent=True, effect=made)
        if effect is None and op.maybe_applied:
            return self._maybe_applied(ref, op, prior)
        if effect is None and (prior.key_sent or op.runs_alone or op.losses):
            return replace(prior, key_sent=True)
        tried = request_of(ref, op) if op.inputs_digest else prior.last_request
        return replace(prior, generation=op.generation + 1, key_sent=False, last_request=tried)

    def _note_files(self, ref: OperationRef, op: Operation, prior: PriorResult) -> PriorResult:
        """Remembers since when the step has made these files, if it made any."""
        if ref.node.impl == LIST_FILES or self._files.in_ports(op.outputs):
            first = first_to_make(prior, op.outputs) or self._view.id
            return replace(prior, made_files=(first, digest_of(op.outputs)))
        return replace(prior, made_files=None) if prior.made_files else prior

    def _still_good(self, op: Operation, prior: PriorResult) -> tuple[Success, ...]:
        """The earlier results of a step that has run again, and so may have overwritten what they left.

        Plain values outlive a conflict: a fork back needs the very ones that the effects were made from.
        """
        if prior.files or not self._ended_in_conflict:
            return ()
        return tuple(old for old in prior.successes if old.outputs and old.outputs != op.outputs)

    def _maybe_applied(self, ref: OperationRef, op: Operation, prior: PriorResult) -> PriorResult:
        prior = replace(prior, key_sent=True)
        if op.effect or (left_in_place.covers_of(ref) and left_in_place.may_have_effect(ref, op)):
            doubt = None if op.state in (SUCCEEDED, COMPENSATED) else "failed"
            return replace(prior, applied=replace(self._effect(ref, op), outputs=None, doubt=doubt))
        return prior

    def _is_of_last_attempt(self, ref: OperationRef) -> bool:
        """Whether no loop or subworkflow round it was tried again, which would have redone earlier steps."""
        return all(
            scope.owner is None or scope.attempt_id == scope.owner.attempt_id(self._ops[scope.owner.id])
            for scope in (around.scope for around in ref.outwards())
            if scope.kind in ("graph", "iteration")
        )

    def _effect(self, ref: OperationRef, op: Operation) -> PriorEffect:
        step = next((around.node.impl for around in ref.outwards() if around.node.impl), "")
        return PriorEffect(
            run=self._view.id,
            step=step_digest(node_to_run(ref, op), ref.scope.graph_index.graph),
            inputs=op.inputs_digest,
            impl=step,
            items=item_digests(self._tx, self._view.program.locate(step_behind(ref.id, self._ops))),
            outputs=op.outputs,
            contract=op.effect.contract if op.effect else None,
            target=op.effect.target if op.effect else None,
            covered=bool(left_in_place.covers_of(ref)),
        )

    def _fingerprint(self, ref: OperationRef, op: Operation) -> str:
        node, graph = ref.node, ref.scope.graph_index.graph
        if node.type != "human":
            return result_fingerprint(node, graph, op.inputs_digest, ())
        inputs = digest_of(self._view.values(op.received))
        return result_fingerprint(node, graph, inputs, item_digests(self._tx, ref))

    def _apply_compensations(self) -> None:
        """Gives what was undone a new key, and puts in doubt what may have been."""
        begun = {
            around.scope.attempt_id: ref.id
            for ref, op in self._attempted
            if op.state == SUCCEEDED or op.maybe_applied
            for around in ref.outwards()
            if around.scope.kind == "undo"
        }
        if not begun:
            return
        order = {name: place for place, name in enumerate(self._ended_at)}
        with_effects = {step_of(name) for name, prior in self.priors.items() if prior.effect}
        # True if it was undone, and False if it may have been. The last attempt that acted counts.
        fates: dict[str, bool | None] = {}
        undone_at: dict[str, int] = {}
        for ref, op in self._attempted:
            if op.sub_call is None and not (_did_nothing(op) and fates.get(stable_id(ref.id)) is not None):
                actions = [around.id for around in ref.outwards() if around.id in begun]
                if actions:
                    undone_at[stable_id(ref.id)] = max(order.get(begun[action], 0) for action in actions)
                elif order.get(ref.id, 0) < undone_at.get(stable_id(ref.id), 0):
                    continue  # It shares the effect of an earlier attempt, which was undone after it.
                is_compensator = is_in_compensator(ref.id)
                undone = is_compensator or any(self._ops[name].state == COMPENSATED for name in actions)
                if undone and not is_compensator and stable_id(ref.id) in with_effects:
                    undone = left_in_place.hidden_by(ref, self._ops) is None
                fates[stable_id(ref.id)] = undone if actions else None
        for name, prior in self.priors.items():
            if (fate := fates.get(step_of(name))) is not None:
                left = None if fate or prior.effect is None else replace(prior.effect, doubt="partly undone")
                # One in doubt keeps the key that a person can look up, until they resolve it as absent.
                rise = left is None and (prior.key_sent or prior.effect is not None)
                self.priors[name] = PriorResult(
                    prior.generation + rise,
                    prior.fence,
                    prior.times_undone + 1,
                    times_renewed=prior.times_renewed,
                    effect=left,
                    applied=None if fate else prior.applied,
                    successes=prior.successes if is_call(name) and not fate else (),
                )

    def _keep_standing_failures(self) -> None:
        """Keeps the failure of a call, for as long as an effect that its step made afterwards is in place."""
        stood = [(ref, op.failure) for ref, op in self._attempted if op.failure_stands and op.failure]
        effects = (name for name, prior in self.priors.items() if prior.effect and is_call(name))
        with_effects = set(map(step_of, effects)) if stood else set()
        for ref, failure in stood:
            prior = self.priors.get(ref.id)
            if prior and prior.effect is None and step_of(ref.id) in with_effects:
                self.priors[ref.id] = replace(prior, failure=prior.failure or (self._view.id, failure))

    def _keep_replaced_failures(self) -> None:
        """Keeps a failure whose handler had an effect: a transfer paid by cheque must not be tried again."""
        handled = [(ref, op) for ref, op in self._attempted if op.state == FAILED and ref.node.handlers]
        if not handled:
            return
        effects = (name for name, prior in self.priors.items() if prior.effect)
        with_effects = {part for name in effects for part in ancestry_of(name)}
        fallbacks = cache(_fallbacks)
        for ref, op in handled:
            name, scope = stable_id(ref.id), ref.scope
            prior = self.priors.get(name) or PriorResult()
            is_item = scope.kind == "iteration"
            others = _members_after(scope, ref) if is_item else fallbacks(scope.graph_index, ref.node.id)
            replaced = any(stable_id(scope.prefix + other) in with_effects for other in others)
            if replaced and op.failure and prior.effect is None:
                self.priors[name] = replace(prior, failure=prior.failure or (self._view.id, op.failure))
            else:
                self.priors[name] = replace(prior, failure=None)


def reachable(program: Program, operation: str) -> OperationRef | None:
    """Locates an operation, if some run of the plan could have it."""
    ref = program.find(operation)
    for around in ref.outwards() if ref else ():
        scope = around.scope
        if scope.kind == "graph" and not around.node.flows:
            return None
        if scope.kind == "iteration" and scope.owner and scope.owner.node.id not in around.node.owners:
            return None
    return ref


def _did_nothing(op: Operation) -> bool:
    if op.state in (SUCCEEDED, COMPENSATED):
        return False
    return op.effect.is_proven_absent if op.effect else not (op.maybe_applied or op.runs_alone or op.losses)


def _members_after(scope: Scope, failed: OperationRef) -> list[str]:
    """The handlers that stand in for a failed item. None do where its failure fails the loop."""
    loop = scope.owner.node.loop if scope.owner else None
    assert loop is not None
    members = members_of(scope.nodes, loop)
    return [] if loop.on_item_failure == "fail" else members[members.index(failed.node.id) + 1 :]


def _fallbacks(graph_index: GraphIndex, node_id: str) -> set[str]:
    """The nodes that only its failure leads to."""
    nodes = graph_index.graph.nodes
    handlers = {route.target for route in nodes[node_id].handlers}

    def onward(starts: set[str]) -> set[str]:
        waiting = list(starts)
        for name in waiting:
            found = set(nodes[name].targets) - starts
            waiting += found
            starts |= found
        return starts

    return onward(set(handlers)) - onward(set(nodes[node_id].targets) - handlers)
