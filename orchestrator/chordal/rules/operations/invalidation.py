"""Decides whether a prior result is out of date because something before it has run again.

Equal inputs prove nothing: a step may rewrite a file and return the same path. So a resume or a fork tracks
when the work before each operation was done. The members of a family are numbered in order, from 0, and this
run has the highest number. Each operation gets two numbers, which are 0 until they are written:

    before   the highest `after` among the operations that it follows
    after    the higher of `before` and the number of the member that made its own result

A result with no effect is taken over only if the member that made it has a number of at least `before`. In
`a -> b -> c`, say, let the first run make all three and a fork run `a` again. Then `b` has `before` 1 and a
result from member 0, so it runs again, and so does `c`. A skipped node or an inherited effect passes the
number on in the same way. A loop or a subworkflow takes the highest `after` of all that ran inside it.
"""

from chordal.rules.graph_index import OperationRef
from chordal.rules.transaction import Transaction
from chordal_shared.model.fields import MEMBER_AFTER, MEMBER_BEFORE, PASSED_OVER, PRIOR_RESULT
from chordal_shared.model.operation_id import stable_id
from chordal_shared.model.plan import Node
from chordal_shared.model.prior_results import PriorResult, Success
from chordal_shared.model.records import Operation


def member_number(tx: Transaction, run: str | None) -> int:
    """A run's position in its family. None stands for this run."""
    lineage = tx.run.head.lineage
    assert lineage is not None
    return len(lineage.family) if run is None else lineage.family.index(run)


def member_before(tx: Transaction, ref: OperationRef) -> int:
    """The operation's `before`. For an operation of a graph, `note_turn` has worked it out already."""
    if ref.scope.kind != "graph":
        _pass_on(tx, ref)
    return tx.read_field(MEMBER_BEFORE + ref.id, int) or 0


def note_turn(tx: Transaction, ref: OperationRef, *, is_passed_over: bool) -> None:
    """Numbers an operation of a graph whose sources have settled, even if it is not going to run."""
    if _has_family(tx):
        _pass_on(tx, ref)
        if is_passed_over:
            tx.set(PASSED_OVER + ref.id, True)


def note_result(tx: Transaction, ref: OperationRef, run: str | None) -> None:
    """Records that `run` made the operation's result. None stands for this run."""
    for outer in ref.outwards():
        _raise_to(tx, MEMBER_AFTER + outer.id, member_number(tx, run))


def note_cached(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    """Numbers a cached step that has ended. If it got the result that it had before, that is not new."""
    if _has_family(tx) and op.attempt and op.reused in (None, "cache"):
        last = repeated_by_cache(tx.peek(PRIOR_RESULT + stable_id(ref.id), PriorResult) or PriorResult(), op)
        note_result(tx, ref, last.run if last else None)


def repeated_by_cache(prior: PriorResult, op: Operation) -> Success | None:
    """The operation's last result in its family, if the cache has given it that very one again."""
    last = prior.successes[0] if prior.successes else None
    return last if last and (last.cached_by or last.run, last.outputs) == (op.cached_by, op.outputs) else None


def _has_family(tx: Transaction) -> bool:
    lineage = tx.run.head.lineage
    return bool(lineage and lineage.family)


def _pass_on(tx: Transaction, ref: OperationRef) -> None:
    fields = [MEMBER_AFTER + operation for operation in _predecessors(tx, ref)]
    if owner := ref.scope.owner:
        fields.append((MEMBER_AFTER if _follows_its_siblings(ref, owner.node) else MEMBER_BEFORE) + owner.id)
    tx.preload(fields)
    before = max((tx.read_field(field, int) or 0 for field in fields), default=0)
    _raise_to(tx, MEMBER_BEFORE + ref.id, before)
    _raise_to(tx, MEMBER_AFTER + ref.id, before)


def _predecessors(tx: Transaction, ref: OperationRef) -> list[str]:
    """The operations that it follows. `awaits` has those that its expressions or its members read."""
    node, scope = ref.node, ref.scope
    if scope.kind != "graph":
        return []
    names = {link.source for link in node.links}
    names.update(node.awaits, node.owners, *(link.awaits for link in node.links))
    names.update(*(wait.watches for name in list(names) if (wait := scope.nodes[name].wait)))
    operations = [scope.prefix + name for name in names]
    if node.quorum is None:
        return operations
    records = tx.peek_all_settled(operations)
    return [operation for operation, op in zip(operations, records, strict=True) if op]


def _follows_its_siblings(ref: OperationRef, owner: Node) -> bool:
    """Whether it follows the rest of its loop, as a handler does. The items of a `forEach` never do."""
    loop = owner.loop
    if loop is None or ref.scope.kind != "iteration":
        return False
    return ref.node.id != loop.body or (loop.kind != "forEach" and loop.max_concurrency == 1)


def _raise_to(tx: Transaction, field: str, number: int) -> None:
    if number and number > (tx.read_field(field, int) or 0):
        tx.set(field, number)
