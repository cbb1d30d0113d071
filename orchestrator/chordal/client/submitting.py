"""Starts a client's runs. Those that are submitted together share round trips and syncs."""

import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from chordal.client.session import Session
from chordal.engine.admission import NoRoom, size_of
from chordal.engine.arguments import with_budget
from chordal.engine.documents import Prepared
from chordal.engine.submission import (
    Submission,
    checked_inputs,
    create_runs,
    find_submitted,
    identity_of,
    require_storable,
)
from chordal_shared import identities
from chordal_shared.amounts import Budget
from chordal_shared.errors import ChordalError, Refused, Unavailable
from chordal_shared.model.records import Head

_BATCH = 100
_WAIT_FOR_ROOM = 60.0


class PartlySubmitted(Unavailable):
    """`submit_many` was cut short. Repeating it with `run_ids` starts only the runs that are missing."""

    def __init__(self, cause: ChordalError, position: int, run_ids: list[str]) -> None:
        super().__init__(
            f"{cause.message}. The first {position:,} of {len(run_ids):,} runs were started, and more may "
            "have been; to start the rest, submit them all again with this error's `run_ids`",
            code=cause.code,
        )
        self.run_ids = run_ids


def new_submission(
    session: Session,
    prepared: Prepared,
    inputs: Mapping[str, Any] | None = None,
    run_id: str | None = None,
    *,
    no_cache: bool = False,
    group: str | None = None,
    budget: Budget | None = None,
) -> Submission:
    """Checks the arguments of `Client.submit`, and makes up an id if there is none. Only files cost I/O."""
    texts, workflow = checked_inputs(prepared, inputs, session.files), prepared.plan.graphs[0].id
    has_fresh_id = run_id is None
    if run_id is None:
        run_id = f"{workflow[:150]}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(5)}"
    else:
        run_id = identities.check_run_id(run_id)
    identity = identity_of(prepared, texts)
    group = workflow if group is None else identities.check_group(group)
    head = Head(
        workflow, prepared.packed.key, identity, run_id, by=session.by, no_cache=bool(no_cache), group=group
    )
    return Submission(run_id, prepared, texts, head, with_budget(budget), has_fresh_id)


def submit_each(session: Session, submissions: Sequence[Submission]) -> list[Exception | None]:
    """Starts runs that have nothing to do with each other. Returns the error of each that has one."""
    errors: list[Exception | None] = [None] * len(submissions)
    new = []
    for position, found in enumerate(find_submitted(session.engine, submissions)):
        try:
            if isinstance(found, Exception):
                raise found
            if not found:
                _admit(session, [submissions[position]])
                new.append(position)
        except Exception as error:
            errors[position] = error
    for first in range(0, len(new), _BATCH):
        batch = new[first : first + _BATCH]
        outcomes = create_runs(session.engine, [submissions[position] for position in batch])
        for position, outcome in zip(batch, outcomes, strict=True):
            errors[position] = outcome
    return errors


def submit_all(
    session: Session,
    prepared: Prepared,
    inputs: Iterable[Mapping[str, Any] | None],
    run_ids: Iterable[str | None] | None,
    **options: Any,
) -> list[str]:
    """Checks every run, then starts them in order, and returns their ids."""
    submissions = _checked(session, prepared, inputs, run_ids, options)
    ids, new = [one.run_id for one in submissions], []
    for position, found in enumerate(find_submitted(session.engine, submissions) if ids else ()):
        if isinstance(found, Exception):
            raise _at(position, found)
        if not found:
            new.append(position)
    for first in range(0, len(new), _BATCH):
        positions = new[first : first + _BATCH]
        batch = [submissions[position] for position in positions]
        try:
            _admit(session, batch, patience=_WAIT_FOR_ROOM if first else 0.0)
        except ChordalError as refusal:
            raise (PartlySubmitted(refusal, positions[0], ids) if first else refusal) from None
        for position, error in zip(positions, create_runs(session.engine, batch), strict=True):
            if error is not None:
                raise PartlySubmitted(error, position, ids) if isinstance(error, ChordalError) else error
    return ids


def _checked(
    session: Session,
    prepared: Prepared,
    inputs: Iterable[Mapping[str, Any] | None],
    run_ids: Iterable[str | None] | None,
    options: dict[str, Any],
) -> list[Submission]:
    each = _listed(inputs, "`inputs` must be a list with the inputs of each run")
    ids = [None] * len(each) if run_ids is None else _listed(run_ids, "`run_ids` must be a list")
    if len(ids) != len(each):
        raise Refused(f"there are {len(each):,} inputs and {len(ids):,} run ids; give one id for each run")
    submissions: list[Submission] = []
    firsts: dict[str, int] = {}
    for position, (given, run_id) in enumerate(zip(each, ids, strict=True)):
        try:
            submissions.append(one := new_submission(session, prepared, given, run_id, **options))
            require_storable(session.engine, one.inputs)
            if submissions[first := firsts.setdefault(one.run_id, position)].head != one.head:
                raise Refused(f"run {one.run_id!r} has other inputs at position {first}")
        except Refused as error:
            raise _at(position, error) from None
    return submissions


def _listed(given: Any, wanted: str) -> list[Any]:
    if isinstance(given, Mapping | str | bytes | set | frozenset) or not isinstance(given, Iterable):
        raise Refused(f"{wanted}, and is a {type(given).__name__}")
    return list(given)


def _admit(session: Session, batch: Sequence[Submission], patience: float = 0.0) -> None:
    """Admits runs of one plan. For `patience` seconds it waits for earlier runs to make room in Redis."""
    prepared, deadline = batch[0].prepared, time.monotonic() + patience
    while True:
        try:
            return session.admission.check(prepared, sum(size_of(prepared, one.inputs) for one in batch))
        except NoRoom:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.1)


def _at(position: int, error: Exception) -> Exception:
    if not isinstance(error, Refused):
        return error
    return Refused(f"inputs[{position}]: {error.message}; no run was started", code=error.code)
