"""The Redis and the workers that a command holds while it works in local mode."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from msgspec.structs import replace

from chordal.local.processes import GuardedProcess, spawn_guard
from chordal.local.server import Server
from chordal.local.standby import WORKER, Standby
from chordal.witness.survivors import session_of, surviving_workers
from chordal_shared.errors import ChordalError, Unavailable
from chordal_shared.settings import Settings, mask_url
from chordal_shared.store.folder import make_private_folder

if TYPE_CHECKING:
    from chordal_shared.ledger.ledger import Ledger
    from chordal_shared.ledger.workers import WorkerInfo

DRAIN_SECONDS = 60.0
INTERRUPTED_DRAIN_SECONDS = 5.0
QUIET_SECONDS = 2.0


class LocalStack:
    """Starts the home's Redis, or joins the commands that already use it.

    Inside the `with` block, `settings` point at that server. Leaving it drains this stack's workers,
    and stops the server unless another command still uses it. The first worker comes from `standby`, if there
    is one.
    """

    def __init__(self, settings: Settings, standby: Standby | None = None) -> None:
        if settings.url and not settings.local:
            raise ChordalError(
                f"local mode is off, because the url is set to {mask_url(settings.url)}. "
                "Unset CHORDAL_URL to use it.",
                code="CH-1016",
            )
        self.settings = settings
        self.workers: list[GuardedProcess] = []
        self._standby = standby
        self._home = Path(settings.home).resolve()
        self._server = Server(self._home / "redis")

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            undo.callback(self._server.leave)
            try:
                self._make_home()
                self._server.join()
                self.settings = replace(self.settings, url=f"unix://{self._server.socket_path}", local=True)
                has_default_witness = Path(self.settings.witness) == Path(self.settings.home, "witness")
                if has_default_witness and self._server.locks != self._home:
                    self.settings = replace(self.settings, witness=str(self._server.locks / "witness"))
            except OSError as error:
                raise Unavailable(
                    f"cannot keep local mode's data in {self._home}: {error}. "
                    "Set CHORDAL_HOME to another folder."
                ) from None
            undo.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            self.stop_workers(INTERRUPTED_DRAIN_SECONDS if error_type else DRAIN_SECONDS)
        finally:
            self._server.leave()

    def start_workers(
        self,
        steps: Sequence[str],
        concurrency: int | None = None,
        queues: Sequence[str] = (),
        *,
        show_logs: bool = False,
    ) -> GuardedProcess:
        """Starts a worker with `concurrency` slots, and returns without waiting for it to be ready.

        Its output goes to a file under the home, or to standard error with `show_logs`.
        """
        arguments = [word for module in steps for word in ("--steps", os.fspath(module))]
        arguments += [] if concurrency is None else ["-c", str(concurrency)]
        arguments += [word for queue in queues for word in ("-Q", queue)]
        standby, self._standby = self._standby, None
        start = partial(standby.start_worker if standby else partial(spawn_guard, WORKER), arguments)
        logs = None if show_logs else self._home / "logs"
        self.workers.append(GuardedProcess(start, self.settings, self.users_lock, logs))
        return self.workers[-1]

    def await_worker(self, ledger: "Ledger") -> "WorkerInfo":
        """Waits until the newest worker has imported its steps, and returns what it says of itself."""
        while True:
            for worker in surviving_workers(ledger):
                if session_of(worker) == self.workers[-1].pid:
                    return worker
            self.check()
            time.sleep(0.004)

    @property
    def users_lock(self) -> int:
        """A descriptor that keeps the server going for as long as any process has it open."""
        return self._server.users_lock

    def check(self) -> None:
        """Raises `Unavailable` if the server or one of this stack's workers has died."""
        self._server.check()
        for worker in self.workers:
            worker.check()

    def stop_workers(self, grace: float = DRAIN_SECONDS) -> None:
        """Gives running steps `grace` seconds to finish, then kills them. Ctrl-C ends the wait."""
        workers, self.workers = self.workers, []
        started = time.monotonic()
        try:
            for worker in workers:
                worker.drain()
            if not _all_end(workers, started + min(grace, QUIET_SECONDS)) and grace > QUIET_SECONDS:
                print(f"Giving running steps {grace:g} s to finish. Ctrl-C stops them now.", file=sys.stderr)
                _all_end(workers, started + grace)
        finally:
            for worker in workers:
                worker.kill()

    def _make_home(self) -> None:
        if not self._home.exists():
            make_private_folder(self._home)
            (self._home / ".gitignore").write_text("*\n")


def _all_end(workers: list[GuardedProcess], deadline: float) -> bool:
    while any(worker.running for worker in workers):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.002)
    return True
