"""Resumes and forks: new runs that share the first one's keys. Such a family has one live run at a time."""

import shlex
from collections.abc import Collection, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec.structs import replace

from chordal.engine.documents import Document, Prepared
from chordal.engine.submission import checked_inputs, identity_of
from chordal.history.cancellation import Effects
from chordal.history.conflicts import conflicts_of
from chordal.history.event_log import node_of
from chordal.history.view import RunView
from chordal.reuse import inherited_fields, staging
from chordal.reuse.forecast import Forecast, ForecastEntry, make_forecast
from chordal.reuse.prior_results import Member
from chordal.rules.digests import holders_of
from chordal.rules.inputs import store_all
from chordal.rules.transaction import Transaction
from chordal.rules.waits import Signal, signal_field
from chordal_shared.errors import Refused
from chordal_shared.model.prior_results import PriorResult
from chordal_shared.model.records import RESULT, Head, Lineage, Result

if TYPE_CHECKING:
    from chordal.client.client import Client
    from chordal.client.run import Run
    from chordal.reuse.cache_reader import CacheReader

_CONFLICTS_NAMED = 5


def family_field(first_run: str) -> str:
    """Lists the members, from the first. A run that was never resumed or forked has none."""
    return "!family:" + first_run


def members_of(client: "Client", first_run: str) -> tuple[str, ...]:
    ledger = client.engine.ledger
    text = ledger.fields(ledger.keys.shared, [family_field(first_run)])[0]
    return msgspec.json.decode(text, type=tuple[str, ...]) if text else (first_run,)


def risk_in_family(client: "Client", run: "Run") -> str | None:
    """Why starting afresh could repeat an effect of another member, though this run's record shows none."""
    head = run.read(lambda view: view.head)
    members = members_of(client, head.first_run)
    if run.id not in members:
        return None
    for member in members:
        for conflict in conflicts_of(client.engine.ledger, member):
            return (
                f"a new run could repeat the effect of {conflict.operation!r}, in conflict in run {member!r}"
            )
    if members[-1] == run.id:
        return None

    def risk(view: RunView) -> str | None:
        if view.standing == "removed":
            return "its evidence has been removed"
        return Effects(view).risk if view.get(RESULT, Result) else "it has not ended yet"

    why = client.run(members[-1]).read(risk)
    return why and f"run {members[-1]!r} has carried it on, and {why}"


class Continuation:
    """A resume or a fork that has been worked out and not started. `forecast` says what it would do."""

    def __init__(
        self,
        client: "Client",
        source: str,
        kind: Literal["resume", "fork"],
        *,
        document: Document | Prepared | None = None,
        inputs: Mapping[str, Any] | None = None,
        rerun: Collection[str] = (),
        reason: str | None = None,
        cache: "CacheReader | None" = None,
        no_cache: bool = False,
    ) -> None:
        self._client, self._source, self._cache = client, client.run(source), cache
        self._rerun = [rerun] if isinstance(rerun, str) else list(rerun)
        earlier = staging.read_values(self._source, _head_of)
        if earlier.lineage and earlier.lineage.kind == "replay":
            raise Refused(
                f"run {source!r} is a replay; {kind} {earlier.lineage.source!r} instead", code="CH-1040"
            )
        ended = self._source.summary()
        if (
            kind == "resume"
            and ended.outcome == "succeeded"
            and not (ended.progress.failed or rerun or no_cache)
        ):
            message = (
                f"run {source!r} has ended: it succeeded, and nothing in it failed; fork it to change it"
            )
            raise Refused(message, code="CH-1020")
        if document is None:
            self.prepared = staging.read_values(self._source, partial(staging.prepared_from, client.engine))
        else:
            self.prepared = client.documents.prepare(document)
        graph = self.prepared.plan.graphs[0]
        kept = staging.read_values(self._source, lambda view: view.values(earlier.inputs))
        kept = {name: value for name, value in kept.items() if name in graph.inputs}
        self._inputs = checked_inputs(self.prepared, {**kept, **(inputs or {})})
        self._lineage = Lineage(kind, source, members_of(client, earlier.first_run), reason=reason)
        identity = identity_of(self.prepared, self._inputs)
        self._partial_head = Head(
            graph.id,
            self.prepared.packed.key,
            identity,
            earlier.first_run,
            by=client.by,
            key_scope=earlier.key_scope,
            no_cache=no_cache or tuple(sorted(self._rerun)) or False,
        )

    @property
    def request(self) -> tuple[object, ...]:
        """What was asked for, which is the same when it is asked for again."""
        head, lineage = self._partial_head, self._lineage
        return lineage.kind, lineage.source, head.identity, sorted(self._rerun), head.no_cache is True

    @cached_property
    def forecast(self) -> Forecast:
        def see(view: RunView) -> Forecast:
            return make_forecast(
                self.prepared.plan,
                self._inputs,
                self._head,
                self._client.settings,
                fields=self._fields,
                blob=view.blob,
                first=self._hand_on_signals,
                cache=self._cache,
            )

        forecast = staging.read_values(self._latest, see)
        for earlier in {self._named.program, staging.read_values(self._latest, lambda view: view.program)}:
            refusals = inherited_fields.renamed(self._pasts, earlier, self.prepared.program)
            forecast.conflict += [ForecastEntry(name, node_of(name), why) for name, why in refusals.items()]
        forecast.conflict = list({found.operation: found for found in forecast.conflict}.values())
        if not forecast.conflict:
            self._add_effects_not_reached(forecast)
        return forecast

    def _add_effects_not_reached(self, forecast: Forecast) -> None:
        met = {found.operation for each in (forecast.reuse, forecast.hold, forecast.fail) for found in each}
        ahead = {found.operation for each in (forecast.run, forecast.follow) for found in each}
        for name, past in self._pasts.items():
            if past.effect and met.isdisjoint(holders := list(holders_of(name))):
                why = f"run {past.effect.run!r} {'may have made' if past.effect.doubt else 'made'} it"
                found = forecast.leave if ahead.isdisjoint(holders) else forecast.keep
                found.append(ForecastEntry(name, node_of(name), why))

    def check(self) -> None:
        """Raises `Refused` if it is already known to conflict with a committed effect."""
        if conflicts := self.forecast.conflict:
            lines = [f"\n  {found.operation}: {found.why}" for found in conflicts[:_CONFLICTS_NAMED]]
            more = f"\n  and {len(conflicts) - len(lines):,} more" if len(conflicts) > len(lines) else ""
            what = f"this {self._lineage.kind} of {self._lineage.source!r}"
            raise Refused(f"{what} is in conflict with what was done:{''.join(lines)}{more}", code="CH-1042")

    def is_started(self, run_id: str | None) -> bool:
        identity, lineage = self._partial_head.identity, self._lineage
        return run_id is not None and staging.already_started(
            self._client, run_id, identity, lineage.kind, lineage.source
        )

    def start(self, run_id: str | None = None) -> "Run":
        client, lineage = self._client, self._lineage
        new_id = staging.id_after(lineage.family[0], f"{lineage.kind}{len(lineage.family)}", run_id)
        if not self.is_started(run_id):
            self.check()
            results = [
                result.outputs
                for past in self._pasts.values()
                for result in (past.effect, *past.successes)
                if result
            ]
            staging.read_values(
                self._latest, lambda view: staging.copy_values(client.engine, view, new_id, results)
            )
            staging.start_run(
                client, new_id, self.prepared, self._inputs, self._head, self._fields, self._join
            )
        return client.run(new_id)

    def _join(self, tx: Transaction) -> None:
        family = self._lineage.family
        members = tx.read_field(family_field(family[0]), tuple[str, ...]) or family[:1]
        if members != family and tx.run.id not in members:
            raise Refused(f"run {members[-1]!r} has just carried {family[0]!r} on", code="CH-1041")
        tx.set(family_field(family[0]), (*family, tx.run.id))
        self._hand_on_signals(tx)

    def _hand_on_signals(self, tx: Transaction) -> None:
        for event, outputs in self._named.signals_for(self.prepared.program, self._rerun).items():
            tx.set(signal_field(event), Signal(store_all(tx, outputs)))

    @cached_property
    def _latest(self) -> "Run":
        """It holds all that the family has done."""
        latest = self._client.run(self._lineage.family[-1])
        if latest.read(lambda view: view.get(RESULT, Result)) is None:
            name = shlex.quote(latest.id)
            raise Refused(
                f"run {latest.id!r} has not ended, and runs that share keys go one at a time. "
                f"Follow it with `chordal wait {name}`, or stop it with `chordal cancel {name}`.",
                code="CH-1041",
            )
        return latest

    @cached_property
    def _head(self) -> Head:
        latest = staging.read_values(self._latest, _head_of)
        forked = self._lineage.kind == "fork" or bool(latest.lineage and latest.lineage.forked)
        # If the ledger has been restored since, it may have forgotten a member, and so an effect.
        return replace(self._partial_head, lineage=replace(self._lineage, forked=forked), epoch=latest.epoch)

    @cached_property
    def _named(self) -> inherited_fields.Source:
        return staging.read_values(self._source, inherited_fields.Source)

    @cached_property
    def _pasts(self) -> dict[str, PriorResult]:
        ledger = self._client.engine.ledger

        def read(view: RunView) -> Member:
            member = Member(view)
            member.forget_changed_files(self._client.settings, ledger.now())
            return member

        member = staging.read_values(self._latest, read)
        for run_id in self._lineage.family:
            for conflict in conflicts_of(ledger, run_id):
                member.doubt(run_id, conflict.operation)
        inherited_fields.forget_results(member.pasts, self.prepared.program, self._rerun)
        return member.pasts

    @cached_property
    def _fields(self) -> dict[str, object]:
        return inherited_fields.fields_for(self._pasts, self._named, self.prepared.program)


def _head_of(view: RunView) -> Head:
    return view.head
