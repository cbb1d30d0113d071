"""The calls that concern a whole fleet. Modules that few callers need are imported on first use."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from chordal.client.run import Run, ids_of
from chordal.client.selection import ActionResult, Selection, apply_to_effects
from chordal.client.session import Session
from chordal.client.watching import wait_for_all
from chordal.engine.arguments import checked_text, require_reason
from chordal.engine.documents import Document, Prepared
from chordal.history import audit
from chordal.history.listing import NEWEST_FIRST, UNFINISHED, Listed, list_runs
from chordal.history.status import Status
from chordal_shared import identities
from chordal_shared.amounts import Budget
from chordal_shared.durations import checked_timeout
from chordal_shared.errors import Refused
from chordal_shared.ledger.workers import WorkerInfo, live_workers
from chordal_shared.model.records import Head

if TYPE_CHECKING:
    from chordal.client.attestation import Attestation
    from chordal.client.evidence import StrPath
    from chordal.evidence.diff import Difference
    from chordal.evidence.retention import Age, Collected
    from chordal.evidence.verify import Verification
    from chordal.history.worklist_search import EffectState
    from chordal.history.worklists import Question, UnsettledEffect
    from chordal.maintenance.schedules.backfill import BackfillRun, Bound
    from chordal.maintenance.schedules.model import Missed, Overlap, Schedule
    from chordal.reuse.comparison import ReplayVerdict
    from chordal.reuse.forecast import Forecast
    from chordal.rules.actions import Resolution


class Client(Session):
    """Talks to a fleet's Redis. It connects on first use, and may be shared between threads.

    With no URL here or in the settings it uses local mode's server, starting it if need be; `chordal up`
    supplies the workers. `by` is the name that its actions are recorded under.
    """

    def submit(
        self,
        document: Document | Prepared,
        inputs: Mapping[str, Any] | None = None,
        run_id: str | None = None,
        *,
        no_cache: bool = False,
        group: str | None = None,
        budget: Budget | None = None,
    ) -> Run:
        """Starts a run, and returns once it is durable. The same id, plan and inputs give the same run.

        `document` is a workflow, a step, a path or a document's bytes. With `no_cache`, cached steps run too.
        `group` is whose share of the fleet the run uses, which is its workflow's id unless given.
        The run is paused once its steps have charged `budget`, an amount or a dict of units and amounts.
        """
        from chordal.client.submitting import new_submission, submit_each

        submission = new_submission(
            self,
            self.documents.prepare(document),
            inputs,
            run_id,
            no_cache=no_cache,
            group=group,
            budget=budget,
        )
        if error := submit_each(self, [submission])[0]:
            raise error
        return Run(self, submission.run_id, submission.prepared.types, is_new=submission.has_fresh_id)

    def submit_many(
        self,
        document: Document | Prepared,
        inputs: Iterable[Mapping[str, Any] | None],
        run_ids: Iterable[str | None] | None = None,
        *,
        no_cache: bool = False,
        group: str | None = None,
        budget: Budget | None = None,
    ) -> list[Run]:
        """Starts a run for each of the inputs, and returns once all are durable. Each gets the options.

        If any is refused, none is started. Repeating the call with the same `run_ids` gives the same runs.
        """
        from chordal.client.submitting import submit_all

        prepared = self.documents.prepare(document)
        started = submit_all(self, prepared, inputs, run_ids, no_cache=no_cache, group=group, budget=budget)
        return [Run(self, run_id, prepared.types) for run_id in started]

    def wait_many(self, runs: Iterable[Run | str], timeout: float | None = None) -> list[Status]:
        """Waits until every run has ended or is held, and returns their statuses in the same order."""
        return wait_for_all(self.engine, ids_of(runs), timeout)

    def dry_run(
        self,
        document: Document | Prepared,
        inputs: Mapping[str, Any] | None = None,
        *,
        steps: Sequence[str] = (),
        no_cache: bool = False,
    ) -> "Forecast":
        """Says what `submit` would run, and why. To look in the cache, it needs the modules of `steps`."""
        from chordal.engine.submission import checked_inputs
        from chordal.reuse.cache_reader import CacheReader
        from chordal.reuse.forecast import make_forecast

        prepared = self.documents.prepare(document)
        head = Head(prepared.plan.graphs[0].id, prepared.packed.key, "", "dry-run", no_cache=bool(no_cache))
        texts = checked_inputs(prepared, inputs, self.files)
        cache = CacheReader(self.settings, steps, lambda: self.engine)
        return make_forecast(prepared.plan, texts, head, self.settings, cache=cache)

    def replay(
        self, source: "StrPath", *, run_id: str | None = None, timeout: float | None = None
    ) -> "ReplayVerdict":
        """Runs the steps of an ended run, or of a bundle's folder, again with no effects, and compares."""
        from chordal.reuse.replay import Replay

        checked_timeout(timeout)
        replay = Replay(self.engine, source)
        run = Run(self, replay.submit(self.admission, self.by, run_id))
        run.wait(timeout)
        return replay.compare(run.id)

    def run(self, run_id: str) -> Run:
        """Finds a run, live or sealed. Raises `NotFound` if there is none."""
        run = Run(self, identities.check_run_id(run_id))
        run.summary()
        return run

    def runs(
        self,
        *,
        outcome: str | Collection[str] = (),
        workflow: str | None = None,
        limit: int | None = 50,
        before: str | None = None,
        failed_items: bool = False,
        search: str = "",
        sort: str = NEWEST_FIRST,
    ) -> list[Listed]:
        """Lists runs, newest first by default. For the next page, give the last one's id as `before`."""
        listed = list_runs(
            self.engine.ledger, outcome, workflow, before, failed_items=failed_items, search=search, sort=sort
        )
        return list(islice(listed, limit))

    def select(
        self,
        *run_ids: str,
        outcome: str | Collection[str] = (),
        workflow: str | None = None,
        all: bool = False,
    ) -> Selection:
        """Selects the runs named, or the unfinished ones that match, to act on together."""
        filtered = bool(outcome or workflow is not None or all)
        if bool(run_ids) == filtered:
            raise Refused("either name the runs, or choose them by outcome, by workflow or all")
        if run_ids:
            return Selection(self, [identities.check_run_id(run_id) for run_id in run_ids])
        matches = list_runs(self.engine.ledger, outcome or UNFINISHED, workflow)
        return Selection(self, [listed.run for listed in matches])

    def effects(
        self,
        run_id: str | None = None,
        *,
        state: "EffectState | None" = None,
        workflow: str | None = None,
        node: str | None = None,
        search: str = "",
        sort: str = "",
    ) -> "list[UnsettledEffect]":
        """The effects that are unknown, held or in conflict, in one run or in the fleet."""
        from chordal.history.worklist_search import Filter, find_effects

        return find_effects(self.engine, Filter(run_id, workflow, node, search, sort), state).entries

    def inbox(
        self,
        run_id: str | None = None,
        *,
        approver: str | None = None,
        workflow: str | None = None,
        node: str | None = None,
        search: str = "",
        sort: str = "",
    ) -> "list[Question]":
        """The human nodes that wait for a decision. With `approver`, those that this person may answer."""
        from chordal.history.worklist_search import Filter, find_questions

        names = () if approver is None else (approver,)
        return find_questions(self.engine, Filter(run_id, workflow, node, search, sort), names).entries

    def resolve(
        self,
        effects: "Collection[UnsettledEffect]",
        resolution: "Resolution",
        outputs: Mapping[str, Any] | None = None,
        *,
        reason: str,
    ) -> list[ActionResult]:
        """Settles some of what `effects` listed. One that has moved on to another attempt is refused."""
        reason = require_reason(reason)

        def resolve(run: Run, operation: str, attempt: int) -> None:
            run.resolve(operation, resolution, outputs, reason=reason, attempt=attempt)

        return apply_to_effects(self, effects, resolve)

    def attest(self, name: str | None = None, *, restore: bool = False, reason: str) -> "Attestation":
        """Gives your word that a host or a worker is gone for good, with every process that it started.

        With `restore`, that everything which ran before the ledger was restored is gone.
        """
        from chordal.client.attestation import attest

        reason = require_reason(reason)
        if bool(name) == restore:
            raise Refused("attest either for a host or worker, or for a restore")
        return attest(self.engine, checked_text(name, "the name") if name else None, self.by, reason)

    def history(self, run_id: str | None = None, *, limit: int | None = 50) -> list[dict[str, Any]]:
        """What operators did, newest first."""
        return list(islice(audit.read_actions(self.engine.ledger, run_id), limit))

    def add_schedule(
        self,
        name: str,
        document: Document | Prepared,
        cron: str,
        *,
        zone: str = "UTC",
        inputs: Mapping[str, Any] | None = None,
        overlap: "Overlap" = "wait",
        missed: "Missed | None" = None,
        replace: bool = False,
        group: str | None = None,
    ) -> "Schedule":
        """Runs the document, as it is now, at set times. An input may be a `ScheduledTime`.

        Adding the same again changes nothing; other terms under the same name need `replace`.
        Unless given, `missed` is `all` for a new schedule with such an input, and otherwise `latest`.
        """
        from chordal.maintenance.schedules import manager

        prepared = self.documents.prepare(document)
        spec = manager.checked_spec(prepared, self.files, cron, zone, inputs or {}, overlap, missed, group)
        self.admission.check(prepared, 0)
        return manager.add(
            self.engine, name, prepared, spec, self.by, overwrite=replace, keep_missed=missed is None
        )

    def schedules(self) -> list["Schedule"]:
        from chordal.maintenance.schedules import manager

        return manager.listed(self.engine.ledger)

    def backfill_schedule(
        self, name: str, start: "Bound", end: "Bound", *, max_active: int = 1, dry_run: bool = False
    ) -> "list[BackfillRun]":
        """Runs a schedule for its past times from `start` to `end` that have no run, and waits for them."""
        from chordal.client.backfill import Backfill

        backfill = Backfill(self, name, start, end, max_active)
        if not dry_run:
            backfill.carry_out()
        return backfill.runs

    def pause_schedule(self, name: str) -> None:
        from chordal.maintenance.schedules import manager

        manager.pause(self.engine.ledger, name, self.by)

    def resume_schedule(self, name: str) -> None:
        """Lets a paused schedule go on. The times that passed meanwhile are not made up."""
        from chordal.maintenance.schedules import manager

        manager.resume(self.engine.ledger, name, self.by)

    def remove_schedule(self, name: str) -> None:
        """Removes a schedule. The runs that it started carry on."""
        from chordal.maintenance.schedules import manager

        manager.remove(self.engine.ledger, name, self.by)

    def verify(self, source: "StrPath", keys: Collection["StrPath"] = ()) -> "Verification":
        """Checks a run's bundle, by id or in a folder, which needs no Redis. `keys` are public key files."""
        from chordal.client import evidence

        if evidence.is_folder(source):
            return evidence.verify_folder(source, self.settings, keys)
        return evidence.verify_run(self, str(source), keys)

    def diff(self, a: "StrPath", b: "StrPath") -> "Difference":
        """Compares two finished runs, each given by its id or by its bundle's folder."""
        from chordal.client import evidence

        return evidence.diff(self, a, b)

    def gc(
        self,
        older_than: "Age" = None,
        *,
        keep_last: int = 0,
        cache_older_than: "Age" = None,
        dry_run: bool = False,
    ) -> "Collected":
        """Removes the bundles of runs that ended `older_than` ago, by default 30 days, unless in use."""
        from chordal.evidence.retention import Collector

        collector = Collector(self.engine, self.by, dry_run=dry_run)
        return collector.collect(older_than, keep_last, cache_older_than)

    def workers(self) -> list[WorkerInfo]:
        return live_workers(self.engine.ledger)
