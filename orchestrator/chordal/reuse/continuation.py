"""Works out a resume or a fork, and starts it."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import Any, Literal, TypeVar

from msgspec.structs import replace

from chordal.engine.admission import Admission
from chordal.engine.documents import Prepared
from chordal.engine.engine import Engine
from chordal.engine.input_files import InputFiles
from chordal.engine.submission import checked_inputs, identity_of
from chordal.history.commands import follow_or_cancel
from chordal.history.conflicts import conflicts_of
from chordal.history.limits import spending_of
from chordal.history.status import SUMMARY_FIELDS, summarize
from chordal.history.view import RunView
from chordal.reuse import family, inherited_fields, staging
from chordal.reuse.cache_reader import CacheReader
from chordal.reuse.content import named_again
from chordal.reuse.files import clock_skew
from chordal.reuse.forecast import Forecast, ForecastEntry, make_forecast
from chordal.reuse.prior_results import PriorResultBuilder
from chordal.reuse.sources import prepared_from, read_source
from chordal.rules.approvals import submitters
from chordal.rules.inputs import store_all
from chordal.rules.limits import budgets
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Refused
from chordal_shared.model.fields import SIGNAL
from chordal_shared.model.operation_id import ancestry_of, node_of
from chordal_shared.model.records import Head, Lineage, Signal

T = TypeVar("T")
_CONFLICTS_NAMED = 5


class Continuation:
    """A resume or a fork that has not been started. `forecast` says what it would do.

    `source` is the run that was named. It gives the plan, unless `prepared` does, and the inputs that are
    not given. The prior results come from the family's latest member, which may be another run.
    """

    def __init__(
        self,
        engine: Engine,
        source: str,
        kind: Literal["resume", "fork"],
        *,
        by: str,
        prepared: Prepared | None = None,
        inputs: Mapping[str, Any] | None = None,
        rerun: Collection[str] = (),
        reason: str | None = None,
        cache: CacheReader | None = None,
        no_cache: bool = False,
    ) -> None:
        def read(view: RunView) -> tuple[Head, Prepared, dict[str, Any]]:
            _check_source(view, kind, needs_failure=kind == "resume" and not (rerun or no_cache))
            return view.head, prepared or prepared_from(view), view.values(view.head.inputs)

        self._engine, self._cache = engine, cache
        self._rerun = [rerun] if isinstance(rerun, str) else list(rerun)
        earlier, self.prepared, kept = read_source(engine, source, read)
        graph = self.prepared.plan.graphs[0]
        files = InputFiles(engine.store.intended)
        self._workspace = files.workspace
        kept = named_again({name: kept[name] for name in kept if name in graph.inputs}, files.workspace)
        self._inputs = checked_inputs(self.prepared, {**kept, **(inputs or {})}, files)
        self._lineage = Lineage(kind, source, family.members_of(engine, earlier.first_run), reason=reason)
        self._partial_head = Head(
            graph.id,
            self.prepared.packed.key,
            identity_of(self.prepared, self._inputs),
            earlier.first_run,
            by=by,
            key_scope=earlier.key_scope,
            group=earlier.group,
            no_cache=no_cache or tuple(sorted(self._rerun)) or False,
        )

    @property
    def request(self) -> tuple[object, ...]:
        """What was asked for, which is the same when it is asked for again."""
        head, lineage = self._partial_head, self._lineage
        return lineage.kind, lineage.source, head.identity, sorted(self._rerun), head.no_cache is True

    @cached_property
    def forecast(self) -> Forecast:
        return self._read_latest(partial(self._forecast_from, lists_files=True))

    @cached_property
    def outlook(self) -> Forecast:
        """As much of the forecast as starting needs. With no effect to conflict with, it lists no files."""
        if any(prior.effect or prior.key_use for prior in self._family.priors.values()):
            return self.forecast
        return self._read_latest(partial(self._forecast_from, lists_files=False))

    def check(self) -> None:
        """Raises `Refused` if it is already known to conflict with a committed effect."""
        if conflicts := self.outlook.conflict:
            lines = [f"\n  {found.operation}: {found.why}" for found in conflicts[:_CONFLICTS_NAMED]]
            more = f"\n  and {len(conflicts) - len(lines):,} more" if len(conflicts) > len(lines) else ""
            what = f"this {self._lineage.kind} of {self._lineage.source!r}"
            raise Refused(f"{what} is in conflict with what was done:{''.join(lines)}{more}", code="CH-1042")

    def is_started(self, run_id: str | None) -> bool:
        """Whether this very request has been started under this id."""
        identity = self._partial_head.identity
        return run_id is not None and staging.already_started(self._engine, run_id, identity, self._lineage)

    def submit(self, admission: Admission, run_id: str | None = None) -> str:
        """Starts the run, unless it has been started already, and returns its id."""
        engine, lineage = self._engine, self._lineage
        new_id = staging.id_after(lineage.family[0], f"{lineage.kind}{len(lineage.family)}", run_id)
        if self.is_started(run_id):
            return new_id

        spending = self._read_latest(spending_of)

        def first(tx: Transaction) -> None:
            family.join(tx, lineage.family)
            self._hand_on_signals(tx)
            budgets.begin(tx, *spending)

        self.check()
        results = (
            result for prior in self._family.priors.values() for result in (prior.effect, *prior.successes)
        )
        outputs = [result.outputs for result in results if result]
        self._read_latest(lambda view: staging.copy_values(engine, view, new_id, outputs))
        staging.start_run(
            engine, admission, new_id, self.prepared, self._inputs, self._head, self._fields, first
        )
        return new_id

    def _forecast_from(self, latest: RunView, *, lists_files: bool) -> Forecast:
        forecast = make_forecast(
            self.prepared.plan,
            self._inputs,
            self._head,
            self._engine.ledger.settings,
            fields=self._fields,
            blob=latest.blob,
            first=self._hand_on_signals,
            cache=self._cache,
            earlier=self._family.earlier_files,
            lists_files=lists_files,
        )
        for earlier in {self._source.program, latest.program}:
            refusals = inherited_fields.renamed_effects(
                self._family.priors, earlier, self.prepared.program, is_typed=self.prepared.types is not None
            )
            forecast.conflict += [ForecastEntry(name, node_of(name), why) for name, why in refusals.items()]
        forecast.conflict = list({found.operation: found for found in forecast.conflict}.values())
        if not forecast.conflict:
            self._add_effects_not_reached(forecast)
        return forecast

    def _add_effects_not_reached(self, forecast: Forecast) -> None:
        met = {found.operation for found in (*forecast.reuse, *forecast.hold, *forecast.fail)}
        ahead = {found.operation for found in (*forecast.run, *forecast.follow)}
        for name, prior in self._family.priors.items():
            if prior.effect and met.isdisjoint(ancestors := list(ancestry_of(name))):
                why = f"run {prior.effect.run!r} {'may have made' if prior.effect.doubt else 'made'} it"
                found = forecast.leave if ahead.isdisjoint(ancestors) else forecast.keep
                found.append(ForecastEntry(name, node_of(name), why))

    def _hand_on_signals(self, tx: Transaction) -> None:
        for event, outputs in self._source.signals_for(self.prepared.program, self._rerun).items():
            tx.set(SIGNAL + event, Signal(store_all(tx, outputs)))

    def _read_latest(self, reader: Callable[[RunView], T]) -> T:
        return read_source(self._engine, self._lineage.family[-1], lambda view: reader(_ended(view)))

    @cached_property
    def _head(self) -> Head:
        latest = self._read_latest(lambda view: view.head)
        forked = self._lineage.kind == "fork" or bool(latest.lineage and latest.lineage.forked)
        lineage, earlier = replace(self._lineage, forked=forked), submitters(latest)
        # If the ledger has been restored since, it may have forgotten a member, and so an effect.
        return replace(self._partial_head, lineage=lineage, epoch=latest.epoch, earlier_submitters=earlier)

    @cached_property
    def _source(self) -> inherited_fields.SourceRun:
        return read_source(self._engine, self._lineage.source, inherited_fields.SourceRun)

    @cached_property
    def _family(self) -> PriorResultBuilder:
        ledger = self._engine.ledger
        skew = clock_skew(ledger.now)
        builder = self._read_latest(lambda view: PriorResultBuilder(view, ledger.settings, skew))
        for run_id in self._lineage.family:
            for conflict in conflicts_of(ledger, run_id):
                builder.add_late_receipt(run_id, conflict.operation)
        builder.earlier_files.forget_changed(builder.priors, self._workspace)
        inherited_fields.forget_results(builder.priors, self.prepared.program, self._rerun)
        return builder

    @cached_property
    def _fields(self) -> dict[str, object]:
        priors, lists = self._family.priors, self._family.key_lists
        return inherited_fields.fields_for(priors, self._source, self.prepared.program, lists)


def _check_source(view: RunView, kind: str, *, needs_failure: bool) -> None:
    if (lineage := view.head.lineage) and lineage.kind == "replay":
        raise Refused(f"run {view.id!r} is a replay; {kind} {lineage.source!r} instead", code="CH-1040")
    summary = summarize(view.fields(SUMMARY_FIELDS))
    if needs_failure and summary.outcome == "succeeded" and not summary.progress.failed:
        message = f"run {view.id!r} has ended: it succeeded, and nothing in it failed; fork it to change it"
        raise Refused(message, code="CH-1020")


def _ended(view: RunView) -> RunView:
    if view.result() is None:
        raise Refused(
            f"run {view.id!r} has not ended, and runs that share keys go one at a time. "
            + follow_or_cancel(view.id),
            code="CH-1041",
        )
    return view
