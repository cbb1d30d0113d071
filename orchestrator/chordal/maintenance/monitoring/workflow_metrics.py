"""The metrics that are labelled by workflow or by schedule."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from chordal.maintenance.schedules import manager
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.metrics import RUN_TIME, RUN_TIME_BOUNDS
from chordal_shared.model.lifecycle import ENDED

Counters = dict[str, dict[str, int]]
"""For each workflow, what `metrics.by_workflow` gives."""
_OTHERS = "(other)"
"""No workflow can have this id."""
_MOST_SCHEDULES = 200
_PLAIN = {
    "failed_items": "Failed items of the workflow's runs that have ended.",
    "retries": "The workflow's attempts that ended and were to be made again.",
    "losses": "The workflow's attempts whose worker was lost.",
}


def fleet_totals(workflows: Counters) -> Counter[str]:
    totals = Counter[str]()
    for counters in workflows.values():
        totals.update({name: count for name, count in counters.items() if not name.startswith(RUN_TIME)})
    return totals


def of_workflows(workflows: Counters) -> Iterator[Metric]:
    runs = CounterMetricFamily(
        "chordal_workflow_runs", "Runs that have ended.", labels=["workflow", "outcome"]
    )
    times = HistogramMetricFamily(
        "chordal_run_seconds", "From a run's submission to its end.", labels=["workflow"]
    )
    plain = {
        name: CounterMetricFamily(f"chordal_workflow_{name}", text, labels=["workflow"])
        for name, text in _PLAIN.items()
    }
    for workflow, counters in sorted(workflows.items()):
        label = workflow or _OTHERS
        for outcome in sorted(ENDED):
            runs.add_metric([label, outcome], counters.get(f"runs:{outcome}", 0))
        for name, family in plain.items():
            family.add_metric([label], counters.get(name, 0))
        timed = {name.partition(":")[2]: n for name, n in counters.items() if name.startswith(RUN_TIME)}
        seconds = timed.pop("sum", 0) / 1000
        bounds = map(floatToGoString, (bound / 1000 for bound in RUN_TIME_BOUNDS))
        buckets = zip(bounds, accumulate(timed.get(str(bound), 0) for bound in RUN_TIME_BOUNDS), strict=True)
        times.add_metric([label], [*buckets, ("+Inf", sum(timed.values()))], seconds)
    yield from (runs, times, *plain.values())


def of_schedules(ledger: Ledger) -> Iterator[Metric]:
    """Past the limit on labels, it leaves out the schedules that are least late."""

    def gauge(name: str, text: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"chordal_schedule_{name}", text, labels=["schedule", "workflow"])

    paused = gauge("paused", "Whether the schedule is paused.")
    lag = gauge("lag_seconds", "How overdue the schedule's next run is.")
    following = gauge("next_timestamp_seconds", "When the schedule's next run is due.")
    started = gauge("last_start_timestamp_seconds", "When the last run that the schedule started was due.")
    now, schedules = ledger.now(), manager.listed(ledger)
    for schedule in sorted(schedules, key=lambda each: each.next or now)[:_MOST_SCHEDULES]:
        labels = [schedule.name, schedule.terms.workflow]
        paused.add_metric(labels, schedule.paused)
        lag.add_metric(labels, 0 if schedule.paused else max(now - (schedule.next or now), 0))
        if schedule.next and not schedule.paused:
            following.add_metric(labels, schedule.next)
        if times := [firing.time for firing in schedule.firings if firing.outcome == "started"]:
            started.add_metric(labels, max(times))
    yield from (paused, lag, following, started)
