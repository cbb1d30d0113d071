"""The fleet's Prometheus metrics. They are read from the ledger, so every process serves the same ones."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import itemgetter

import msgspec
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from chordal.engine import latency
from chordal.history.backlog import backlogs
from chordal.history.unreadable import Unreadable, read_in_bulk
from chordal.maintenance.monitoring.server_metrics import gauge, of_redis, of_workers
from chordal.maintenance.monitoring.workflow_metrics import fleet_totals, of_schedules, of_workflows
from chordal_shared.errors import ChordalError, Unavailable
from chordal_shared.ledger import ended, ended_steps, indexes, metrics, runs, timers
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.lifecycle import ENDED
from chordal_shared.model.records import Operation

log = logging.getLogger("chordal.metrics")

_QUEUE_GAUGES = {
    "offers": ("backlog", "Offers of work that no slot has claimed. One may carry many quick steps."),
    "age": ("backlog_age_seconds", "For how long the oldest unclaimed offer has waited."),
    "busy": ("running", "Slots that are at work."),
    "waiting": ("steps_waiting", "Steps that are ready and wait for a slot."),
    "running": ("steps_running", "Steps that are running."),
    "lost": ("steps_lost", "Steps whose worker was lost, and which no keeper has recovered yet."),
    "slots": ("slots", "Slots of the live workers that serve the queue."),
    "workers": ("workers", "Live workers that serve the queue."),
}
_VERDICTS = ("committed", "absent", "absent_final", "conflicting", "indeterminate")
_COUNTERS: dict[str, tuple[str, str | None, tuple[str, ...]]] = {
    # Its help, its label, and the label's values that start at zero so that the first rise can be seen.
    "runs": ("Runs that have ended.", "outcome", tuple(sorted(ENDED))),
    "failed_items": ("Failed items of loops that continue or break, in runs that have ended.", None, ("",)),
    "retries": ("Attempts that ended and were to be made again.", None, ("",)),
    "losses": ("Attempts whose worker was lost.", None, ("",)),
    "verdicts": ("Answers that probes gave about unknown effects.", "verdict", _VERDICTS),
    "dropped": ("Notices and traces that could not be delivered.", "kind", ("webhook", "traces")),
}


class FleetCollector:
    """Reads every metric afresh for each scrape."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def collect(self) -> list[Metric]:
        try:
            with self._ledger.connection.provisional():  # They matter most when no replica is left.
                found = [*self._queues(), *self._waiting(), *self._lags(), *self._counters()]
                found += [*of_schedules(self._ledger), *of_workers(self._ledger)]
            found += of_redis(self._ledger)
        except Unavailable as error:
            log.warning("%s", error)
            found = []
        return [gauge("ledger_up", "Whether the ledger could be read.", bool(found)), *found]

    def _queues(self) -> Iterator[Metric]:
        queues = backlogs(self._ledger)
        for field, (name, text) in _QUEUE_GAUGES.items():
            family = GaugeMetricFamily(f"chordal_queue_{name}", text, labels=["queue"])
            for queue, backlog in queues.items():
                family.add_metric([queue], getattr(backlog, field))
            yield family

    def _waiting(self) -> Iterator[Metric]:
        effects, conflicts, inbox = indexes.sizes(self._ledger, "effects", "conflicts", "inbox")
        yield gauge("effects_unsettled", "Effects that are not settled, held or not.", effects)
        yield gauge("effects_held", "Effects that wait for a person to resolve them.", self._held())
        yield gauge("effects_conflicting", "Effects that may have happened twice.", conflicts)
        yield gauge("decisions_waiting", "Human nodes that wait for a decision.", inbox)

    def _held(self) -> int:
        def tallies(wanted: Sequence[tuple[str, str]]) -> list[str | None]:
            rows = runs.fields_of_many(self._ledger, [(run, [operation]) for run, operation in wanted])
            return [msgspec.json.decode(text, type=Operation).tally for (text,) in rows if text]

        held = 0
        for entries in indexes.pages(self._ledger, "effects"):
            for found in read_in_bulk(list(map(indexes.split, entries)), tallies, itemgetter(0)):
                if isinstance(found, Unreadable):
                    log.warning("%s", found)
                # Nothing but a person can settle an effect that cannot be read.
                held += found == "held" or isinstance(found, Unreadable)
        return held

    def _lags(self) -> Iterator[Metric]:
        yield gauge("timer_lag_seconds", "How overdue the earliest timer is.", timers.lag(self._ledger))
        unsealed = ended.backlog(self._ledger)
        yield gauge("sealing_backlog", "Ended runs that are not sealed yet.", unsealed.runs)
        yield gauge("sealing_lag_seconds", "How long ago the next run to be sealed ended.", unsealed.seconds)

    def _counters(self) -> Iterator[Metric]:
        counts = defaultdict(dict, {name: dict.fromkeys(known[2], 0) for name, known in _COUNTERS.items()})
        workflows = metrics.by_workflow(self._ledger)
        yield from of_workflows(workflows)
        for field, count in (fleet_totals(workflows) + Counter(metrics.counters(self._ledger))).items():
            name, _, value = field.partition(":")
            counts[name][value] = count
        yield _latencies(counts.pop(latency.COUNTER, {}))
        yield _ended_steps(counts.pop(ended_steps.COUNTER, {}))
        for name, by_value in counts.items():
            text, label, _ = _COUNTERS.get(name, (f"Count of {name}.", any(by_value) and "kind", ()))
            metric = "chordal_" + re.sub(r"\W", "_", name)
            counter = CounterMetricFamily(metric, text, labels=[label] if label else [])
            for value, count in by_value.items():
                counter.add_metric([value] if label else [], count)
            yield counter


def registry_for(ledger: Ledger) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(FleetCollector(ledger))
    return registry


def serve_metrics(ledger: Ledger, address: str, port: int) -> None:
    """Serves the metrics over HTTP, from a thread."""
    try:
        start_http_server(port, address, registry_for(ledger))
    except OSError as error:
        message = f"cannot serve metrics on {address} port {port}: {error.strerror}"
        raise ChordalError(message, code="CH-1606") from None


def _ended_steps(counts: dict[str, int]) -> Metric:
    text = "Attempts of steps that have ended."
    counter = CounterMetricFamily("chordal_queue_steps_ended", text, labels=["queue", "outcome"])
    for queue in sorted({field.partition(":")[2] for field in counts}):
        for outcome in ended_steps.OUTCOMES:
            counter.add_metric([queue, outcome], counts.get(f"{outcome}:{queue}", 0))
    return counter


def _latencies(counts: dict[str, int]) -> Metric:
    histogram = HistogramMetricFamily("chordal_step_seconds", "How long attempts took.", labels=["step"])
    for step in sorted({field.partition(":")[2] for field in counts}):
        totals = accumulate(counts.get(f"{bound}:{step}", 0) for bound in latency.BUCKETS)
        buckets = list(zip(map(floatToGoString, latency.BUCKETS), totals, strict=True))
        histogram.add_metric([step], buckets, counts.get(f"sum:{step}", 0) / 1e6)
    return histogram
