"""Acts on many runs or effects. Each is a write of its own, and one refusal does not stop the rest."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import msgspec

from chordal.client.run import Run
from chordal.client.session import Session
from chordal.history.unreadable import Unreadable, reading_run
from chordal_shared.errors import NotFound, Refused
from chordal_shared.store.store import Corrupt, Missing

if TYPE_CHECKING:
    from chordal.history.worklists import UnsettledEffect


class ActionResult(msgspec.Struct, omit_defaults=True):
    """What came of an action on one run or effect. `refusal` is None if it was done."""

    run: str
    operation: str | None = None
    code: str | None = None
    refusal: str | None = None


class Selection:
    """Runs to cancel, pause or resume together: those that matched when it was made."""

    def __init__(self, session: Session, run_ids: Sequence[str]) -> None:
        self._session, self.ids = session, list(dict.fromkeys(run_ids))

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"<Selection of {len(self)} runs>"

    def cancel(self, reason: str | None = None, *, compensate: bool = False) -> list[ActionResult]:
        return self.apply(lambda run: run.cancel(reason, compensate=compensate))

    def pause(self, reason: str | None = None) -> list[ActionResult]:
        return self.apply(lambda run: run.pause(reason))

    def resume(self, reason: str | None = None) -> list[ActionResult]:
        """Lets those that are paused go on. A run that has ended is resumed by itself, with `Run.resume`."""
        return self.apply(lambda run: run.unpause(reason))

    unpause = resume

    def apply(self, action: Callable[[Run], object]) -> list[ActionResult]:
        return [_try(ActionResult(run_id), action, Run(self._session, run_id)) for run_id in self.ids]


def apply_to_effects(
    session: Session, effects: "Iterable[UnsettledEffect]", action: Callable[[Run, str, int], object]
) -> list[ActionResult]:
    """Calls the action with each effect's run, operation and attempt."""
    return [
        _try(ActionResult(e.run, e.operation), action, Run(session, e.run), e.operation, e.attempt)
        for e in effects
    ]


def _try(result: ActionResult, action: Callable[..., object], *arguments: object) -> ActionResult:
    try:
        with reading_run(result.run):
            action(*arguments)
    except (Refused, NotFound, Unreadable, Missing, Corrupt) as error:
        result.code, result.refusal = error.code, error.message
    return result
