"""Searches, filters and sorts the questions and the unsettled effects.

Each is judged by its record alone, and only those of the page that is asked for are described in full.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import chain, islice
from operator import itemgetter
from typing import Any, Generic, Literal, NamedTuple, TypeVar, get_args

import msgspec
from msgspec import Raw

from chordal.engine.engine import Engine
from chordal.history import worklists
from chordal.history.files import OperationFiles
from chordal.history.open_operations import OpenOperation, open_operations, readable
from chordal.history.searching import in_natural_order, matcher, read_sort
from chordal.history.worklists import Question, UnsettledEffect
from chordal.rules import approvals
from chordal.rules.effects.reconciliation import is_unsettled
from chordal.rules.transaction import INLINE_BYTES, Transaction
from chordal_shared.errors import Refused
from chordal_shared.ledger import conflicts, indexes
from chordal_shared.model.operation_id import node_of, step_of
from chordal_shared.model.records import BLOB_MARK, Asking, Operation
from chordal_shared.values import describe

T = TypeVar("T")
EffectState = Literal["held", "unknown", "conflict"]


class Filter(NamedTuple):
    """`node` is a node's id or an operation's. With no `sort`, the order is that of the runs' ids."""

    run: str | None = None
    workflow: str | None = None
    node: str | None = None
    search: str = ""
    sort: str = ""

    def allows(self, workflow: str | None, operation: str) -> bool:
        is_named = self.node is None or self.node in (operation, node_of(operation), step_of(operation))
        return is_named and self.workflow in (None, workflow)

    @property
    def takes_all(self) -> bool:
        return self == Filter(self.run)


class Found(NamedTuple, Generic[T]):
    """A page, where the next one starts if there is one, and how many match in all."""

    entries: list[T]
    next: int | None
    total: int


class _Match(msgspec.Struct, gc=False):
    """One that passed the filter, with what it can be sorted by."""

    source: OpenOperation | UnsettledEffect
    run: str
    operation: str
    workflow: str | None = None
    since: float | None = None
    deadline: float | None = None
    target: str | None = None


Keys = Mapping[str, Callable[[_Match], Any]]
_COMMON_KEYS: Keys = {
    "run": lambda one: in_natural_order(f"{one.run}\n{one.operation}"),
    "operation": lambda one: in_natural_order(one.operation),
    "workflow": lambda one: one.workflow and in_natural_order(one.workflow),
    "since": lambda one: one.since or 0.0,
}
QUESTION_KEYS: Keys = {**_COMMON_KEYS, "deadline": lambda one: one.deadline}
EFFECT_KEYS: Keys = {**_COMMON_KEYS, "target": lambda one: one.target and in_natural_order(one.target)}


def find_questions(
    engine: Engine, wanted: Filter, approver: Iterable[str] = (), start: int = 0, limit: int | None = None
) -> Found[Question]:
    """With `approver`, which is the names of one person, only the questions that they may answer now."""
    now, matches, names = cache(engine.ledger.now), matcher(wanted.search), tuple(approver)

    def judge(one: OpenOperation) -> _Match | None:
        op, head = one.read(), one.run.head
        if op.waiting != "person" or not wanted.allows(head.workflow, one.id):
            return None
        asking = op.asking or Asking()
        if names or matches:
            (node, label), approvers = worklists.about(engine, one), approvals.approvers_at(asking, now())
            barred = approvals.barred(head, node)
            if names and not any(approvals.may_answer(name, approvers, barred) for name in names):
                return None
            texts = (one.run.id, one.id, head.workflow, *label, *approvers, *_texts(op.received))
            if matches and not matches("\n".join(filter(None, texts))):
                return None
        return _Match(one, one.run.id, one.id, head.workflow, asking.since, asking.deadline)

    found = readable(open_operations(engine, "inbox", wanted.run), judge)
    size = indexes.count(engine.ledger, wanted.run, "inbox") if wanted.takes_all and not names else None
    page = _page(found, size, wanted.sort, QUESTION_KEYS, start, limit)
    return _described(page, partial(worklists.as_question, engine, now))


def find_effects(
    engine: Engine, wanted: Filter, state: EffectState | None = None, start: int = 0, limit: int | None = None
) -> Found[UnsettledEffect]:
    """With `state`, only those that wait for a person, or for their probe, or that are in conflict."""
    if state not in (None, *get_args(EffectState)):
        known = ", ".join(get_args(EffectState))
        raise Refused(f"an effect has no state {describe(state)}; there are: {known}", code="CH-5045")
    ledger, matches = engine.ledger, matcher(wanted.search)

    def judge(one: OpenOperation) -> _Match | None:
        op, workflow = one.read(), one.run.head.workflow
        if op.effect is None or not is_unsettled(op) or not wanted.allows(workflow, one.id):
            return None
        if state not in (None, "held" if op.effect.held else "unknown"):
            return None
        target = worklists.target_of(one.run.program.locate(one.id).node, op)
        if matches and not matches("\n".join(filter(None, (target, *_effect_texts(engine, one, op))))):
            return None
        return _Match(one, one.run.id, one.id, workflow, op.effect.since, target=target)

    def in_conflict() -> Iterator[_Match]:
        for one in worklists.conflicts(ledger, wanted.run) if state in (None, "conflict") else ():
            text = f"{one.run}\n{one.operation}\n{one.key}\n{one.held}"
            if wanted.allows(one.workflow, one.operation) and (not matches or matches(text)):
                yield _Match(one, one.run, one.operation)

    found = chain(readable(open_operations(engine, "effects", wanted.run), judge), in_conflict())
    is_whole = wanted.takes_all and state is None
    size = indexes.count(ledger, wanted.run, "effects", conflicts.OPEN) if is_whole else None
    page = _page(found, size, wanted.sort, EFFECT_KEYS, start, limit)
    return _described(page, partial(worklists.as_effect, ledger.now()))


def _effect_texts(engine: Engine, one: OpenOperation, op: Operation) -> Iterator[str | None]:
    assert op.effect is not None
    tx, cause = Transaction(one.run), op.effect.cause
    yield from (one.run.id, one.id, one.run.head.workflow, *worklists.about(engine, one)[1])
    yield from (worklists.key_of(tx, one.id, op), op.effect.held)
    yield from (cause.code, cause.message) if cause else ()
    if op.sub_call:
        yield from _texts(op.sub_call.inputs)
    else:
        inputs = OperationFiles(tx).inputs(tx.locate(one.id), op)
        yield from _texts({name: Raw(msgspec.json.encode(value)) for name, value in inputs.items()})


def _texts(stored: Mapping[str, Raw] | None) -> Iterator[str]:
    """Values as a person would type them. A large one is not searched, since it is stored apart."""
    for value in (stored or {}).values():
        if len(text := bytes(value)) <= INLINE_BYTES and not text.startswith(BLOB_MARK):
            yield text.decode()
            if b"\\" in text:
                yield from _strings_in(msgspec.json.decode(text))


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(part)


def _page(
    found: Iterator[_Match], size: int | None, sort: str, keys: Keys, start: int, limit: int | None
) -> Found[_Match]:
    """If the `size` of the whole is known, nothing beyond the page is read."""
    end = math.inf if limit is None else start + limit
    if sort:
        name, is_descending = read_sort(sort, keys)
        keyed = [(keys[name](one), one) for one in found]
        known = sorted(
            (pair for pair in keyed if pair[0] is not None), key=itemgetter(0), reverse=is_descending
        )
        matches = [one for _, one in known] + [one for key, one in keyed if key is None]
    else:
        matches = list(found if size is None or limit is None else islice(found, start + limit + 1))
    following = int(end) if len(matches) > end else None
    return Found(matches[start:following], following, size if size and following else len(matches))


def _described(page: Found[_Match], read: Callable[[OpenOperation], Any]) -> Found[Any]:
    entries: list[Any] = []
    for one in (match.source for match in page.entries):
        entries += readable([one], read) if isinstance(one, OpenOperation) else [one]
    return Found(entries, page.next, page.total)
