"""The local workers that a command starts for one run. Little is imported before they have been started."""

import os
import secrets
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from msgspec.structs import replace

from chordal.local.stack import LocalStack
from chordal.local.worker import new_log
from chordal.witness.presence import Presence
from chordal.witness.survivors import surviving_workers
from chordal_shared.settings import Settings

if TYPE_CHECKING:
    from chordal.client.client import Client
    from chordal.client.run import Run
    from chordal.engine.documents import Prepared
    from chordal_shared.model.plan import Plan

FEWEST_SLOTS, MOST_SLOTS = 8, 32
_LONGEST_PROBE_WAIT = 15.0


class LocalWorkers(LocalStack):
    """Its workers serve no other run. `inherited` is the name and the lock of a detached command's crew."""

    def __init__(
        self,
        settings: Settings,
        steps: Sequence[str],
        slots: int | None,
        inherited: tuple[str, int] | None = None,
    ) -> None:
        self.name, lock = inherited or (secrets.token_hex(6), None)
        super().__init__(replace(settings, crew=self.name))
        self._presence = Presence(settings.home, self.name, lock)
        self.is_needed = True
        """False if other workers have the steps that this command was not given."""
        self._steps, self._slots = steps, slots
        self._started: tuple[int, list[str]] | None = None

    def __enter__(self) -> Self:
        super().__enter__()
        self._presence.take()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # First, so that the same command given again during the drain finds this one interrupted.
        self._presence.release()
        super().__exit__(error_type)

    def start_early(self) -> None:
        """Guesses at what the plan will need, so that the worker starts while it is made."""
        if self._steps:
            self._start(self._slots or FEWEST_SLOTS, ["default"])

    def start_for(self, plan: "Plan") -> None:
        from chordal.language.planning.outline import width

        queues = {node.queue for graph in plan.graphs for node in graph.nodes.values()}
        self._start(
            self._slots or min(max(width(plan), FEWEST_SLOTS), MOST_SLOTS), sorted({"default", *queues})
        )

    def muster(self, client: "Client", prepared: "Prepared", *, detach: bool) -> None:
        """Sees to workers for the plan. Raises `Refused` unless every working node resolves."""
        from chordal.engine.admission import check_steps
        from chordal.engine.dispatch.local_queues import serving

        ledger, nodes = client.engine.ledger, prepared.working_nodes
        if self._steps and not detach:
            self.start_for(prepared.plan)
            client.warm_up()
            own = self.await_worker(ledger)
            names, non_idempotent = set(own.steps), list(own.non_idempotent)
        else:
            from chordal.cli.documents import import_steps

            registry = import_steps(self._steps)
            names, non_idempotent = set(registry.names()), registry.non_idempotent()
        others = serving(ledger, surviving_workers(ledger), None)
        served = {(queue, step) for w in others for queue in w.queues for step in w.steps}
        own_nodes = [node for node in nodes if node.impl in names or (node.queue, node.impl) not in served]
        lack = "no module given with --steps has that step" if self._steps else "no --steps was given"
        check_steps(own_nodes, names, non_idempotent, lack)
        client.admission.expect(names)
        borrows = len(own_nodes) < len(nodes)
        self.is_needed = (
            bool(self._steps) or not borrows or any((n.queue, n.impl) not in served for n in nodes)
        )
        if self.is_needed and not detach:
            self.start_for(prepared.plan)

    def take_on(
        self,
        client: "Client",
        run_id: str | None,
        request: Sequence[object] = (),
        words: Sequence[object] = (),
        *,
        afresh: bool = False,
    ) -> "Run | None":
        """Makes the run that the client creates next the crew's, or else returns an interrupted one.

        A run that the user has not named is known again by `request`, which is what it is asked to do, and
        by `words`, which are the arguments that asked.
        """
        from chordal.cli.interruptions import digest_of, take_over
        from chordal.engine.dispatch.local_queues import FollowedRun
        from chordal.maintenance.rerouting import Rerouter

        Rerouter(client.engine).reroute()  # Clears earlier crews' empty queues, which a brief run would not.
        wanted = FollowedRun(has_workers=self.is_needed)
        if run_id is None and request:
            wanted = replace(wanted, request=digest_of(*request), words=digest_of(*(words or request)))
        client.engine.membership.expect(wanted)
        return take_over(client, wanted, afresh=afresh) if wanted.request else None

    def serve(self, client: "Client", run_id: str) -> None:
        """After `take_on`, for a run that may have existed already."""
        ledger = client.engine.ledger
        client.engine.membership.assign(write := ledger.write(), run_id)
        ledger.apply_anyway(write)

    def detach(self, run_id: str) -> int:
        """Hands the run to a process in the background, and returns its id."""
        slots = [f"--concurrency={self._slots}"] if self._slots else []
        lock = self._presence.descriptor
        assert lock is not None
        arguments = ["carry", *(f"--steps={module}" for module in self._steps), *slots]
        arguments += ["--crew", self.name, str(lock), "--", run_id]
        with new_log(Path(self.settings.home, "logs")).open("ab") as log:
            carrier = subprocess.Popen(
                [sys.executable, "-P", "-m", "chordal", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | self.settings.to_environment(),
                pass_fds=[lock],
                start_new_session=True,
            )
        self._presence.hand_on()
        return carrier.pid

    def ask_probes_again(self, client: "Client", run: "Run") -> None:
        """A run that was held while no worker ran would otherwise be reported before its probes are heard."""
        if not self.workers or run.summary().outcome != "held":
            return

        def asking() -> set[tuple[str, int]]:
            return {(effect.operation, effect.asks) for effect in client.effects(run.id) if effect.asking}

        unheard, deadline = asking(), time.monotonic() + _LONGEST_PROBE_WAIT
        while (unheard := unheard & asking()) and time.monotonic() < deadline:
            self.check()
            time.sleep(0.05)

    def _start(self, slots: int, queues: list[str]) -> None:
        if self._started != (slots, queues):
            self.stop_workers()
            self._started = slots, queues
            self.start_workers(self._steps, slots, queues)
