"""A client's connection: what `Client`, `Run` and `Selection` all act through."""

import atexit
import logging
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Self

from chordal.engine.arguments import LONGEST_NAME, checked_text
from chordal.engine.dispatch.publisher import CeleryPublisher
from chordal.engine.documents import Documents
from chordal.engine.engine import Engine, whoami
from chordal.engine.input_files import InputFiles
from chordal_shared.errors import Unavailable
from chordal_shared.ledger import ended
from chordal_shared.ledger.durability import shorten_append_only_file
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.settings import Settings, load_settings
from chordal_shared.store.store import Store

if TYPE_CHECKING:
    from chordal.engine.admission import Admission

log = logging.getLogger("chordal.sealer")

_PARTING_SECONDS = 2.0


class Session:
    """One user's settings, name and planned documents, with an engine that connects on first use."""

    def __init__(
        self,
        url: str | None = None,
        *,
        profile: str | None = None,
        settings: Settings | None = None,
        by: str | None = None,
    ) -> None:
        self.settings = settings or load_settings(url=url, profile=profile)
        self.by = whoami() if by in (None, "") else by
        self.documents = Documents(self.settings)
        self.files = InputFiles(self._open_store)
        self._resources = ExitStack()

    @property
    def by(self) -> str:
        """The name that actions are recorded under."""
        return self._by

    @by.setter
    def by(self, name: object) -> None:
        self._by = checked_text(name, "`by`", LONGEST_NAME)

    @property
    def names(self) -> tuple[str, ...]:
        """The names by which an approval may know this user: `by`, and `user` if that is `user@host` here."""
        user = self.by.rpartition("@")[0]
        return (self.by, user) if user and self.by == whoami() else (self.by,)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnects. The next call connects again."""
        self._resources.close()
        for name in ("engine", "admission"):
            vars(self).pop(name, None)

    @property
    def is_connected(self) -> bool:
        return "engine" in vars(self)

    @cached_property
    def engine(self) -> Engine:
        settings = self.settings
        if settings.url is None:
            from chordal.local.stack import LocalStack

            settings = self._resources.enter_context(LocalStack(settings)).settings
            atexit.register(self.close)
        publisher = CeleryPublisher(settings)
        engine = Engine(Ledger.open(settings), publisher, self.by)
        engine.reinstate = _reinstate
        self._resources.callback(engine.ledger.connection.close)
        self._resources.callback(publisher.close)
        if settings.local:
            self._resources.callback(_seal_before_leaving, engine)
        return engine

    @cached_property
    def admission(self) -> "Admission":
        from chordal.engine.admission import Admission

        self.engine.store.check_before_submitting()
        return Admission(self.engine.ledger)

    def _open_store(self) -> Store | None:
        """Local mode's store is known without starting its Redis."""
        settings = self.settings
        return (
            Store(settings.store) if settings.url is None and settings.store else self.engine.store.intended()
        )

    def warm_up(self) -> None:
        """Connects, and loads what sending needs, so that the first `submit` does not have to."""
        app = self.engine.publisher.app  # type: ignore[attr-defined]
        app.tasks, app.backend, app.amqp  # noqa: B018


def _seal_before_leaving(engine: Engine) -> None:
    """Seals for a moment, since local mode may have no sweeper once this process has gone, and tidies."""
    engine.ledger.connection.patience = 0
    try:
        if ended.count(engine.ledger):
            from chordal.evidence.sealing import seal_all

            seal_all(engine, _PARTING_SECONDS)
    except Unavailable as error:
        log.warning("finished runs stay in Redis until they can be sealed: %s", error)
    else:
        with suppress(Unavailable):
            shorten_append_only_file(engine.ledger.connection)


def _reinstate(engine: Engine, run_id: str) -> bool:
    from chordal.evidence.reinstate import reinstate_if_stored

    return reinstate_if_stored(engine, run_id)
