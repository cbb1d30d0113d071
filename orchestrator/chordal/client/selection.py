"""Acting on many runs or effects. Each is a write of its own, and one refusal does not stop the rest."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

import msgspec

from chordal.client.run import Run
from chordal.history.unreadable import Unreadable, reading_run
from chordal_shared.errors import NotFound, Refused
from chordal_shared.store.store import Corrupt, Missing

if TYPE_CHECKING:
    from chordal.client.client import Client

T = TypeVar("T")


class Acted(msgspec.Struct, omit_defaults=True):
    """What came of one of them. `refusal` is None if it was done."""

    run: str
    operation: str | None = None
    code: str | None = None
    refusal: str | None = None


def act_on_each(subjects: Iterable[tuple[Acted, T]], action: Callable[[T], object]) -> list[Acted]:
    results = []
    for result, subject in subjects:
        try:
            with reading_run(result.run):
                action(subject)
        except (Refused, NotFound, Unreadable, Missing, Corrupt) as error:
            result.code, result.refusal = error.code, error.message
        results.append(result)
    return results


class Selection:
    """The runs that matched when it was made."""

    def __init__(self, client: "Client", run_ids: Sequence[str]) -> None:
        self._client, self.ids = client, list(dict.fromkeys(run_ids))

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"<Selection of {len(self)} runs>"

    def cancel(self, reason: str | None = None, *, compensate: bool = False) -> list[Acted]:
        return self._each(lambda run: run.cancel(reason, compensate=compensate))

    def pause(self, reason: str | None = None) -> list[Acted]:
        return self._each(lambda run: run.pause(reason))

    def resume(self, reason: str | None = None) -> list[Acted]:
        """Lets those that are paused go on. A run that has ended is resumed by itself, with `Run.resume`."""
        return self._each(lambda run: run.unpause(reason))

    unpause = resume

    def _each(self, action: Callable[[Run], object]) -> list[Acted]:
        return act_on_each(((Acted(run_id), Run(self._client, run_id)) for run_id in self.ids), action)
