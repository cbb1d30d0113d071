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

Files are known by their content, so a step that deals in them sees for itself what has changed. Each number
is therefore kept at three levels. A step heeds one level, and its own result raises the first few:

    its inputs and outputs      heeds    raises
    hold no file                0        0, 1 and 2
    outputs hold files          0        0
    inputs hold files           1        0 and 1
    both hold files             2        0
    and inputs nothing else     none     0

A step that has run again and made the same files counts as the member that first made them.
"""

from typing import Any

from msgspec import Raw

from chordal.rules.digests import digest_of
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import resolve_inputs
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Fault
from chordal_shared.files.reference import refs_in
from chordal_shared.model.fields import MEMBER_AFTER, MEMBER_BEFORE, PASSED_OVER, PRIOR_RESULT
from chordal_shared.model.lifecycle import SUCCEEDED
from chordal_shared.model.operation_id import stable_id
from chordal_shared.model.plan import Node
from chordal_shared.model.prior_results import FileUse, PriorResult, Success
from chordal_shared.model.records import Operation
from chordal_shared.steps.builtin import LIST_FILES

Numbers = tuple[int, int, int]
_STORED: Any = int | Numbers
"""One number stands for three that are the same."""
_HEEDS: dict[FileUse, int] = {"none": 0, "makes": 0, "takes": 1, "both": 2}
_RAISES: dict[FileUse, int] = {"none": 3, "takes": 2, "makes": 1, "both": 1, "only": 1}


def member_number(tx: Transaction, run: str | None) -> int:
    """A run's position in its family. None stands for this run."""
    lineage = tx.run.head.lineage
    assert lineage is not None
    return len(lineage.family) if run is None else lineage.family.index(run)


def member_before(tx: Transaction, ref: OperationRef) -> Numbers:
    """The operation's `before`. For an operation of a graph, `note_turn` has worked it out already."""
    if ref.scope.kind != "graph":
        _pass_on(tx, ref)
    return _read(tx, MEMBER_BEFORE + ref.id)


def is_up_to_date(tx: Transaction, result: Success, before: Numbers) -> bool:
    """Whether the result is no older than the work before it that it has to heed."""
    return result.file_use == "only" or member_number(tx, result.run) >= before[_HEEDS[result.file_use]]


def note_turn(tx: Transaction, ref: OperationRef, *, is_passed_over: bool) -> None:
    """Numbers an operation of a graph whose sources have settled, even if it is not going to run."""
    if _has_family(tx):
        _pass_on(tx, ref)
        if is_passed_over:
            tx.set(PASSED_OVER + ref.id, True)


def note_result(tx: Transaction, ref: OperationRef, run: str | None, use: FileUse = "none") -> None:
    """Records that `run` made the operation's result. None stands for this run."""
    if number := member_number(tx, run):
        levels = _RAISES[use]
        for outer in ref.outwards():
            _raise_to(tx, MEMBER_AFTER + outer.id, (number, number * (levels > 1), number * (levels > 2)))


def take_from_draft(tx: Transaction, draft: Transaction, ref: OperationRef) -> None:
    """Numbers a subworkflow whose operations have ended in a transaction that will not be committed."""
    numbers = _read(draft, MEMBER_AFTER + ref.id)
    for outer in ref.outwards():
        _raise_to(tx, MEMBER_AFTER + outer.id, numbers)


def note_taken(tx: Transaction, ref: OperationRef, prior: PriorResult, result: Success) -> None:
    """Numbers an operation that has been given one of its prior results."""
    first = prior.made_files[0] if prior.made_files and result is prior.successes[0] else result.run
    note_result(tx, ref, first, result.file_use)


def note_ending(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    """Numbers a step that has run, or been found in the cache. Only now is it known what is new about it."""
    was_claimed = op.inputs_digest is not None or (ref.node.cache and op.attempt)
    if not (_has_family(tx) and was_claimed and op.reused in (None, "cache")) or op.sub_call:
        return
    prior = tx.peek(PRIOR_RESULT + stable_id(ref.id), PriorResult) or PriorResult()
    if last := repeated_by_cache(prior, op):
        note_taken(tx, ref, prior, last)
    elif op.effect or op.committed_call or ref.node.compensators:
        note_result(tx, ref, None)
    elif first := first_to_make(prior, op.outputs):
        note_result(tx, ref, first, "makes")
    else:
        note_result(tx, ref, None, _use_in_this_run(tx, ref, op))


def first_to_make(prior: PriorResult, outputs: dict[str, Raw] | None) -> str | None:
    """The run since which the operation has made these very files, if it has."""
    return prior.made_files[0] if prior.made_files and prior.made_files[1] == digest_of(outputs) else None


def _use_in_this_run(tx: Transaction, ref: OperationRef, op: Operation) -> FileUse:
    """As much of it as decides what the step raises. One that fails counts as one that makes files."""
    if ref.node.impl == LIST_FILES or any(refs_in([tx.value(one) for one in (op.outputs or {}).values()])):
        return "makes"
    try:
        takes_files = any(refs_in(resolve_inputs(tx, ref, op)))
    except Fault:
        return "none"
    return "none" if not takes_files else "takes" if op.state == SUCCEEDED else "both"


def repeated_by_cache(prior: PriorResult, op: Operation) -> Success | None:
    """The operation's last result in its family, if the cache has given it that very one again."""
    last = prior.successes[0] if prior.successes else None
    return last if last and (last.cached_by or last.run, last.outputs) == (op.cached_by, op.outputs) else None


def _has_family(tx: Transaction) -> bool:
    lineage = tx.run.head.lineage
    return bool(lineage and lineage.family)


def _pass_on(tx: Transaction, ref: OperationRef) -> None:
    sources = dict.fromkeys(_predecessors(tx, ref), MEMBER_AFTER)
    if owner := ref.scope.owner:
        sources[owner.id] = MEMBER_AFTER if _follows_its_siblings(ref, owner.node) else MEMBER_BEFORE
    fields = [prefix + operation for operation, prefix in sources.items()]
    # Redis has no numbers yet for an operation that this write creates.
    tx.preload([prefix + name for name, prefix in sources.items() if tx.reads.get(name) != ""])
    before = _highest((0, 0, 0), *(_read(tx, field) for field in fields))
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


def _read(tx: Transaction, field: str) -> Numbers:
    stored = tx.read_field(field, _STORED) or 0
    return (stored, stored, stored) if isinstance(stored, int) else stored


def _highest(*numbers: Numbers) -> Numbers:
    first, second, third = map(max, zip(*numbers, strict=True))
    return first, second, third


def _raise_to(tx: Transaction, field: str, numbers: Numbers) -> None:
    if numbers[0] and (raised := _highest(old := _read(tx, field), numbers)) != old:
        tx.set(field, raised[0] if raised[0] == raised[2] else raised)
