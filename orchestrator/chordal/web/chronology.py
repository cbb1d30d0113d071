"""When each of a run's attempts ran, and which of them made up its critical path.

A run's log is read once. While the run is live, each question reads only what has been added since.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import Lock

import msgspec
from cachetools import TTLCache

from chordal.history.attempts import AttemptSpan, AttemptTracker, spans_of
from chordal.history.view import RunView
from chordal.language.validation.analysis import collector_paused
from chordal.web.drawing import DrawnNode, DrawnPlan, drawn_plan
from chordal_shared.model.events import EndedEvent, EventLine
from chordal_shared.model.lifecycle import COMPENSATED, RUNNING, SETTLED
from chordal_shared.model.operation_id import is_call, is_in_compensator, parse_prefix, split_id

MOST_ATTEMPTS = 250_000
_CACHED_ATTEMPTS = 2 * MOST_ATTEMPTS
_CACHED_RUNS = 32
_CACHED_SECONDS = 300
_NOT_YET = 2**62
_WAITS = ("human", "wait")


class _Course(msgspec.Struct, gc=False):
    """An operation's first and last moves. They are positions in the log, since many moves share a time."""

    node: DrawnNode
    prefix: str
    began: int
    ended: int = _NOT_YET
    ran: bool = False


class _Scope(msgspec.Struct, gc=False):
    """A graph or an iteration. `owner` is the subworkflow or the loop, and is empty for the run's graph."""

    owner: str
    nodes: dict[str, DrawnNode]
    follows: str | None = None
    """For an iteration that had to wait for its turn, the operation whose end gave it that."""


class Chronology:
    """What has been read of one run's log."""

    def __init__(self, plan: DrawnPlan) -> None:
        self.partial = False
        self._plan, self._tracker = plan, AttemptTracker(until_doubt=True)
        self._spans: list[AttemptSpan] = []
        self._courses: dict[str, _Course] = {}
        self._scopes = {"": _Scope("", plan.graphs[0].nodes)}
        self._iterations = Counter[str]()
        self._last_ended: dict[str, str] = {}
        self._path: list[str] | None = None
        self._writes = self._moves = 0
        self._is_whole = False

    def __len__(self) -> int:
        return len(self._courses)

    def catch_up(self, view: RunView) -> None:
        if not (self._is_whole or self.partial):
            with collector_paused():
                self._spans += spans_of(self._tracker.ended_by(self._noted(view.events(self._writes))))

    def spans(self) -> list[AttemptSpan]:
        """The attempts of steps and of waits, without those that were reused."""
        running = () if self.partial else map(AttemptSpan.begun_by, self._tracker.running.values())
        courses, reused = self._courses, self._tracker.reused
        return [
            span
            for span in (*self._spans, *running)
            if (course := courses.get(span.operation))
            and (course.node.impl or course.node.type in _WAITS)
            and (span.operation, span.number) not in reused
        ]

    def count_reused(self) -> int:
        return sum(not is_call(operation) for operation, _ in self._tracker.reused)

    def is_wait(self, operation: str) -> bool:
        """Whether it waits for a person, an event or a time, on no slot."""
        return not self._courses[operation].node.impl

    def critical_path(self) -> list[str]:
        """The operations that decided when the run ended, from the last to the first.

        It begins with what ended last, or has not ended. Each operation is followed by what it waited for.
        """
        if self._path is None:
            self._path = list(self._walk_back())
        return self._path

    def _noted(self, events: Iterable[EventLine]) -> Iterator[EventLine]:
        for event in events:
            if event.write >= self._writes:
                if len(self._spans) >= MOST_ATTEMPTS:
                    self.partial = True
                    return
                self._writes, self._path = event.write + 1, None
            if new := event.event.partition(">")[2]:
                self._note_move(event.operation, new)
            elif event.event == EndedEvent.NAME:
                self._is_whole = True
            yield event

    def _note_move(self, operation: str, new: str) -> None:
        self._moves += 1
        if (course := self._courses.get(operation)) is None:
            if is_call(operation):
                return
            prefix, name = split_id(operation)
            scope = self._scopes.get(prefix) or self._open_scope(prefix)
            course = self._courses[operation] = _Course(scope.nodes[name], prefix, self._moves)
        if new == RUNNING:
            course.ran = True
        elif new in SETTLED and new != COMPENSATED:
            course.ended = self._moves
            self._last_ended[self._scopes[course.prefix].owner] = operation

    def _open_scope(self, prefix: str) -> _Scope:
        parsed = parse_prefix(prefix)
        owner = self._courses.get(parsed.owner)
        if parsed.kind == "iteration" and owner and (loop := owner.node.loop):
            self._iterations[parsed.attempt_id] += 1
            waited = self._iterations[parsed.attempt_id] > loop.max_concurrency
            follows = self._last_ended.get(parsed.owner) if waited else None
            scope = _Scope(parsed.owner, self._scopes[owner.prefix].nodes, follows)
        else:
            scope = _Scope(parsed.owner, self._plan.graph_at(prefix).nodes)
        self._scopes[prefix] = scope
        return scope

    def _walk_back(self) -> Iterator[str]:
        last_in: dict[str, str] = {}
        for operation, course in self._courses.items():
            if course.ran and not is_in_compensator(operation):
                owner = self._scopes[course.prefix].owner
                if owner not in last_in or course.ended > self._courses[last_in[owner]].ended:
                    last_in[owner] = operation
        at = last_in.get("")
        while at:
            while at in last_in:
                at = last_in.pop(at)
            yield at
            at = self._cause_of(at)

    def _cause_of(self, operation: str) -> str | None:
        """The last to end of the operations that this one waited for, or else that its owner did."""
        while course := self._courses.get(operation):
            sources = (course.prefix + name for name, _ in course.node.sources())
            ends = {found.ended: name for name in sources if (found := self._courses.get(name))}
            if earlier := [ended for ended in ends if ended < course.began]:
                return ends[max(earlier)]
            if (scope := self._scopes[course.prefix]).follows:
                return scope.follows
            operation = scope.owner
        return None


def _cache_size(known: Chronology) -> int:
    return min(max(len(known), _CACHED_ATTEMPTS // _CACHED_RUNS), _CACHED_ATTEMPTS)


_cache: TTLCache[object, Chronology] = TTLCache(_CACHED_ATTEMPTS, _CACHED_SECONDS, getsizeof=_cache_size)
_lock = Lock()


@contextmanager
def chronology_of(view: RunView) -> Iterator[Chronology]:
    """Lends a run's chronology, brought up to date. Threads take turns, so they share one reading."""
    # The time of submission tells apart two runs that had the same id.
    key, plan = (view.id, view.head.plan, view.times()[0]), drawn_plan(view)
    with _lock:
        # It is out of the cache meanwhile, so that a reading that fails halfway is forgotten.
        known = _cache.pop(key) if key in _cache else Chronology(plan)
        known.catch_up(view)
        _cache[key] = known
        yield known
