"""Lists the items of each `forEach` that have had an effect, so that a fork notices when one moves."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

from chordal.rules.digests import item_bodies
from chordal.rules.graph_index import OperationRef, Program
from chordal.rules.iterations import has_keys, iterations_of
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Fault
from chordal_shared.model.fields import EFFECT_ITEMS
from chordal_shared.model.operation_id import Label, node_of, scopes_of, stable_id
from chordal_shared.model.prior_results import EffectItems, PriorResult
from chordal_shared.model.records import Operation


class KeyLists:
    """The keys that the latest member's loops had, and what it had been told of earlier ones."""

    def __init__(self, tx: Transaction, attempted: Iterable[tuple[OperationRef, Operation]]) -> None:
        self._tx = tx
        self._labels: dict[str, list[Label]] = {}
        for ref, op in attempted:
            if op.item_count and has_keys(ref, op):
                with suppress(Fault):  # Its keys were refused.
                    self._labels[stable_id(ref.id)] = list(iterations_of(tx, ref, op).labels)

    def beside(self, loop: str, with_effects: set[Label]) -> tuple[Label, ...]:
        """The other keys of the last list that held all of these. None of those is one of these renamed."""
        labels: Sequence[Label] = self._labels.get(loop, ())
        if not with_effects.issubset(labels):
            inherited = self._tx.peek(EFFECT_ITEMS + loop, EffectItems)
            labels = inherited.other_keys if inherited else ()
        return tuple(label for label in labels if label not in with_effects)


def effect_items(
    priors: Mapping[str, PriorResult],
    in_source: Callable[[str], OperationRef | None],
    program: Program,
    lists: KeyLists,
) -> dict[str, EffectItems]:
    """The fields for a run of `program`. `in_source` locates an effect, if the run that was named has it."""
    digests: dict[str, dict[int, str]] = defaultdict(dict)
    labels: dict[str, set[Label]] = defaultdict(set)
    nodes = defaultdict(set)
    for operation, prior in priors.items():
        effect = prior.effect
        if effect and effect.doubt is None and (ref := in_source(operation)):
            for body, item in zip(item_bodies(ref), effect.items, strict=False):
                if isinstance(index := body.scope.label, int):
                    digests[body.scope.attempt_id][index] = item
                    nodes[body.scope.attempt_id].add(ref.node.id)
        # A step that relies on its idempotency key would act again under another item's.
        for scope in scopes_of(operation) if effect or prior.key_use else ():
            if scope.kind == "iteration":
                nodes[scope.owner].add(node_of(operation))
                if isinstance(scope.iteration, str) or _has_keys(program, scope.owner):
                    labels[scope.owner].add(scope.iteration)
    return {
        EFFECT_ITEMS + loop: EffectItems(
            {} if labels[loop] else digests[loop],
            tuple(sorted(names)),
            tuple(sorted(labels[loop], key=str)),
            lists.beside(loop, labels[loop]) if labels[loop] else (),
        )
        for loop, names in nodes.items()
    }


def _has_keys(program: Program, loop: str) -> bool:
    ref = program.find(loop)
    return bool(ref and ref.node.loop and ref.node.loop.key)
