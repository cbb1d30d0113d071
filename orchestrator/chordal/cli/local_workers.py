"""The local workers that a command starts for one run."""

import os
import secrets
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Self

import click
from msgspec.structs import replace

from chordal.cli.options import import_steps, open_client
from chordal.local.command_lock import CommandLock
from chordal.local.forking import may_fork
from chordal.local.processes import new_log
from chordal.local.stack import LocalStack
from chordal.local.standby import Standby
from chordal.witness.survivors import surviving_workers
from chordal_shared.settings import Settings

if TYPE_CHECKING:
    from chordal.client.client import Client
    from chordal.client.run import Run
    from chordal.engine.documents import Prepared
    from chordal_shared.model.plan import Plan

FEWEST_SLOTS, MOST_SLOTS = 8, 32
_LONGEST_PROBE_WAIT = 15.0
_NEEDED_BY_BOTH = (
    "chordal.authoring.typed.flows",
    "chordal.engine.dispatch.app",
    "chordal.engine.engine",
    "chordal.rules.runner",
)
"""What a command and its worker would otherwise each import."""


def stand_by(settings: Settings) -> Standby | None:
    """Has a worker's code loaded on the side, for the rest of the command. None where forking is not safe.

    Call it before any of the user's code is imported.
    """
    if not may_fork(settings):
        return None
    for module in _NEEDED_BY_BOTH:
        import_module(module)
    return click.get_current_context().with_resource(closing(Standby()))


class LocalWorkers(LocalStack):
    """Local mode's Redis, with workers that serve one run and no other.

    A command calls `provide_for`, `expect_run` and `assign_run`, in that order. `inherited` is the name and
    the lock that a command has handed to this process with `detach`.
    """

    def __init__(
        self,
        settings: Settings,
        steps: Sequence[str],
        slots: int | None,
        standby: Standby | None,
        inherited: tuple[str, int] | None = None,
    ) -> None:
        self.name, lock = inherited or (secrets.token_hex(6), None)
        super().__init__(replace(settings, crew=self.name), standby)
        self._lock = CommandLock(settings.home, self.name, lock)
        self.is_needed = True
        """False if other workers have the steps that this command was not given."""
        self._steps, self._slots = steps, slots

    def __enter__(self) -> Self:
        super().__enter__()
        self._lock.take()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # First, so that the same command given again during the drain finds this one interrupted.
        self._lock.release()
        super().__exit__(error_type)

    @cached_property
    def client(self) -> "Client":
        return open_client(self.settings)

    def start_for(self, plan: "Plan") -> None:
        """Starts a worker that suits the plan, unless one has been started."""
        from chordal.language.planning.outline import width

        if not self.workers:
            queues = {node.queue for graph in plan.graphs for node in graph.nodes.values()}
            slots = self._slots or min(max(width(plan), FEWEST_SLOTS), MOST_SLOTS)
            self.start_workers(self._steps, slots, sorted({"default", *queues}))

    def provide_for(self, prepared: "Prepared", *, detach: bool) -> None:
        """Starts workers for the plan if need be. Raises `Refused` if no worker has one of its steps."""
        from chordal.engine.admission import check_steps
        from chordal.engine.dispatch.local_queues import serving
        from chordal.history.competition import check_requests
        from chordal_shared.steps.registry import is_builtin, load_installed

        client = self.client
        ledger, nodes = client.engine.ledger, prepared.working_nodes
        queues = tuple({node.queue for node in nodes})
        if self._steps and not detach:
            self.start_for(prepared.plan)
            client.warm_up()
            for impl in filter(is_builtin, {node.impl or "" for node in nodes}):
                load_installed(impl)  # The checks below need it, and the worker is still starting.
            own = self.await_worker(ledger)
            names, non_idempotent = set(own.steps), list(own.non_idempotent)
        else:
            registry = import_steps(self._steps)
            names, non_idempotent = set(registry.names()), registry.non_idempotent()
        others = serving(ledger, surviving_workers(ledger), None)
        served = {(queue, step) for w in others for queue in w.queues for step in w.steps}
        own_nodes = [node for node in nodes if node.impl in names or (node.queue, node.impl) not in served]
        lack = "no module given with --steps has that step" if self._steps else "no --steps was given"
        check_steps(own_nodes, names, non_idempotent, lack)
        if self._steps and not detach:  # No other worker is going to come, so it would wait for ever.
            cure = "CHORDAL_CPUS and CHORDAL_MEMORY say what local workers have."
            check_requests(client.engine.traits, nodes, [*others, replace(own, queues=queues)], cure)
        client.admission.expect(names)
        others_suffice = len(own_nodes) < len(nodes) and all((n.queue, n.impl) in served for n in nodes)
        self.is_needed = bool(self._steps) or not others_suffice
        if self.is_needed and not detach:
            self.start_for(prepared.plan)

    def expect_run(
        self, request: Sequence[object], arguments: Sequence[object], *, new: bool
    ) -> "Run | None":
        """Takes on the run that the client creates next, or else returns an interrupted one to carry on.

        An interrupted run is recognised by `request`, which is what it was asked to do, and by the command's
        `arguments`, which stay the same when a file is edited. With no `request`, none is looked for.
        """
        from chordal.cli.interrupted_runs import digest_of, take_over
        from chordal.maintenance.rerouting import Rerouter
        from chordal_shared.ledger.followed_runs import FollowedRun

        # Clears the empty queues of earlier commands, which a brief run would not get round to.
        Rerouter(self.client.engine).reroute()
        wanted = FollowedRun(has_workers=self.is_needed)
        if request:
            wanted = replace(wanted, request=digest_of(*request), words=digest_of(*(arguments or request)))
        self.client.engine.local_routing.expect(wanted)
        return take_over(self.client, wanted, new=new) if request else None

    def assign_run(self, run_id: str) -> None:
        """Gives these workers the run, which is needed if it existed before `expect_run`."""
        engine = self.client.engine
        engine.local_routing.assign(write := engine.ledger.write(), run_id)
        engine.ledger.apply_anyway(write)

    def detach(self, run_id: str) -> int:
        """Hands the run to a process in the background, and returns its pid."""
        slots = [f"--concurrency={self._slots}"] if self._slots else []
        lock = self._lock.descriptor
        assert lock is not None
        arguments = ["carry", *(f"--steps={module}" for module in self._steps), *slots]
        arguments += ["--crew", self.name, str(lock), "--", run_id]
        with new_log(Path(self.settings.home, "logs")).open("ab") as log:
            background = subprocess.Popen(
                [sys.executable, "-P", "-m", "chordal", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | self.settings.to_environment(),
                pass_fds=[lock],
                start_new_session=True,
            )
        self._lock.hand_on()
        return background.pid

    def wait_for_probes(self, run: "Run") -> None:
        """Waits a little for a held run's probes, which could not be asked while no worker ran."""
        if not self.workers or run.summary().outcome != "held":
            return

        def asking() -> set[tuple[str, int]]:
            return {(e.operation, e.asks) for e in self.client.effects(run.id) if e.asking}

        unanswered, deadline = asking(), time.monotonic() + _LONGEST_PROBE_WAIT
        while (unanswered := unanswered & asking()) and time.monotonic() < deadline:
            self.check()
            time.sleep(0.05)
