"""Which member of a family made the work that an operation comes after. The first run's era is 0.

Equal inputs prove nothing, since a step may have rewritten the file that it names. So a result with no effect
is taken over only if nothing before it belongs to a later era than its own.
"""

from chordal.rules.graph_index import OperationRef, stable_id
from chordal.rules.transaction import Transaction
from chordal_shared.model.plan import Node
from chordal_shared.model.prior_results import PASSED_OVER, PAST, PriorResult, Success
from chordal_shared.model.records import Operation

_BEFORE, _AFTER = "@before:", "@after:"


def era_of(tx: Transaction, run: str | None) -> int:
    """None stands for this run."""
    lineage = tx.run.head.lineage
    assert lineage is not None
    return len(lineage.family) if run is None else lineage.family.index(run)


def era_before(tx: Transaction, at: OperationRef) -> int:
    """The latest era among what it follows. For an operation of a graph, `note_turn` has worked that out."""
    if at.frame.kind != "graph":
        _note(tx, at)
    return tx.read_field(_BEFORE + at.id, int) or 0


def note_turn(tx: Transaction, at: OperationRef, *, is_passed_over: bool) -> None:
    """For each operation of a graph. One that is skipped or never reached still passes an era on."""
    if _has_family(tx):
        _note(tx, at)
        if is_passed_over:
            tx.set(PASSED_OVER + at.id, True)


def note_result(tx: Transaction, at: OperationRef, run: str | None) -> None:
    """`run` made it, or with None this one does."""
    for place in at.outwards():
        _raise_to(tx, _AFTER + place.id, era_of(tx, run))


def note_cached(tx: Transaction, at: OperationRef, op: Operation) -> None:
    """For a cached step that has ended. It is no news if the cache gave it the result that it had before."""
    if _has_family(tx) and op.attempt and op.reused in (None, "cache"):
        last = repeated_by_cache(tx.peek(PAST + stable_id(at.id), PriorResult) or PriorResult(), op)
        note_result(tx, at, last.run if last else None)


def repeated_by_cache(past: PriorResult, op: Operation) -> Success | None:
    """The operation's last result in its family, if the cache has given it that very one again."""
    last = past.successes[0] if past.successes else None
    return last if last and (last.cached_by or last.run, last.outputs) == (op.cached_by, op.outputs) else None


def _has_family(tx: Transaction) -> bool:
    lineage = tx.run.head.lineage
    return bool(lineage and lineage.family)


def _note(tx: Transaction, at: OperationRef) -> None:
    fields = [_AFTER + operation for operation in _predecessors(tx, at)]
    if owner := at.frame.owner:
        fields.append((_AFTER if _follows_its_siblings(at, owner.node) else _BEFORE) + owner.id)
    tx.preload(fields)
    before = max((tx.read_field(field, int) or 0 for field in fields), default=0)
    _raise_to(tx, _BEFORE + at.id, before)
    _raise_to(tx, _AFTER + at.id, before)


def _predecessors(tx: Transaction, at: OperationRef) -> list[str]:
    """The planner has put what a node's expressions read in `awaits`, and what its members read too."""
    node, frame = at.node, at.frame
    if frame.kind != "graph":
        return []
    names = {link.source for link in node.links}
    names.update(node.awaits, node.owners, *(link.awaits for link in node.links))
    names.update(*(wait.watches for name in list(names) if (wait := frame.nodes[name].wait)))
    operations = [frame.prefix + name for name in names]
    if node.quorum is None:
        return operations
    return [
        operation for operation, op in zip(operations, tx.peek_all_settled(operations), strict=True) if op
    ]


def _follows_its_siblings(at: OperationRef, owner: Node) -> bool:
    """A handler follows what failed. The items of a `forEach` are independent, however few run at once."""
    loop = owner.loop
    if loop is None or at.frame.kind != "iteration":
        return False
    return at.node.id != loop.body or (loop.kind != "forEach" and loop.max_concurrency == 1)


def _raise_to(tx: Transaction, field: str, era: int) -> None:
    if era and era > (tx.read_field(field, int) or 0):
        tx.set(field, era)
