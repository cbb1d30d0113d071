"""The metrics of the machines: Redis's memory and replication, and the workers' memory."""

from collections.abc import Iterator
from operator import itemgetter

from prometheus_client.core import GaugeMetricFamily, Metric

from chordal_shared.ledger import workers
from chordal_shared.ledger.durability import memory_use, read_info
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.replication import read_replication

_MOST_WORKERS = 200


def gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"chordal_{name}", text, value)


def of_redis(ledger: Ledger) -> Iterator[Metric]:
    used, most = memory_use(read_info(ledger.connection, "memory"))
    yield gauge("redis_memory_bytes", "The memory that Redis uses.", used)
    yield gauge("redis_memory_limit_bytes", "Redis's maxmemory, or else its host's memory.", most)
    if state := read_replication(ledger.connection):
        lag = max((replica.lag_bytes for replica in state.replicas), default=0)
        yield gauge("replicas_live", "Replicas that follow the primary.", state.live_replicas)
        yield gauge("replicas_known", "Replicas, counting those that are down.", state.known_replicas)
        yield gauge("replicas_needed", "Replicas that must have each write.", state.needed_replicas)
        yield gauge("replication_lag_bytes", "How far behind the slowest connected replica is.", lag)
        yield gauge("replication_stalled", "Whether work waits for a replica.", bool(state.shortage))
        if state.kind == "sentinel":
            yield gauge("sentinels_live", "Sentinels that watch the primary.", state.live_sentinels)
            yield gauge("sentinels_known", "Sentinels, counting those that are down.", state.sentinels)


def of_workers(ledger: Ledger) -> Iterator[Metric]:
    """Past the limit on labels, it leaves out the workers that use least."""
    text = "The resident memory of a worker, with its slots and their children."
    family = GaugeMetricFamily("chordal_worker_memory_bytes", text, labels=["worker"])
    used = workers.memory_of(ledger, [worker.name for worker in workers.live_workers(ledger)])
    for name, size in sorted(used.items(), key=itemgetter(1))[-_MOST_WORKERS:]:
        family.add_metric([name], size)
    yield family
