"""The command that looks for what would keep runs from finishing, and names the cure for each."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal

import click
import msgspec

from chordal.cli.options import PATH, fleet_command, import_steps, open_client, steps_option
from chordal.cli.output import duration, echo, plural, show
from chordal.cli.references import find_document, with_own_steps
from chordal.client.client import Client
from chordal.client.run import Run
from chordal.engine.admission import FULL, check_steps
from chordal.history.competition import LARGER_WORKER, check_requests, unmet
from chordal.history.listing import list_runs
from chordal.witness.deaths import check_witness
from chordal.witness.survivors import surviving_workers
from chordal_shared.errors import ChordalError
from chordal_shared.ledger import fleet, indexes, queues, timers
from chordal_shared.ledger.durability import memory_use, read_info
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.replication import read_replication
from chordal_shared.model.offers import whole_queue
from chordal_shared.store.fleet import try_writing

_RUNS_EXAMINED = 20


class Check(msgspec.Struct, frozen=True):
    """One thing that was found, and how to put it right. A `note` is worth knowing, and stops nothing."""

    name: str
    status: Literal["ok", "note", "problem"]
    message: str
    cure: str | None = None


@fleet_command
@click.argument("files", metavar="[FILE]...", nargs=-1, type=PATH)
@steps_option
def doctor(files: Sequence[str], steps: Sequence[str]) -> int:
    """Check Redis, the store, the workers and what runs are waiting for. Exits 1 on a problem.

    Given workflows, it also checks that the workers, or --steps, have every step that they name.
    """
    client = open_client()
    checks = _run_check("redis", _redis(client), "Put that right in Redis, or check CHORDAL_URL.")
    if client.is_connected:
        ledger = client.engine.ledger
        checks += _run_check("replicas", _replicas(ledger), "Check that Redis's servers are up.")
        with ledger.connection.provisional():  # It has most to say when no replica is left.
            checks += _rest_of_fleet(client, files, steps)
    healthy = all(check.status != "problem" for check in checks)
    show({"ok": healthy, "checks": checks}, lambda _: _print_checks(checks))
    return 0 if healthy else 1


def _rest_of_fleet(client: Client, files: Sequence[str], steps: Sequence[str]) -> Iterator[Check]:
    ledger = client.engine.ledger
    cure = "CHORDAL_STORE must be this fleet's, and writable, with room."
    yield from _run_check("store", _store(client), cure)
    cure = "Set CHORDAL_WITNESS to a folder on a local disk that has room."
    yield from _run_check("witness", _witness(ledger), cure)
    yield from (*_workers(ledger), *_timers(ledger), *_stuck_runs(client), *_effects(ledger))
    for file in files:
        cure = "Correct the document, or start a worker with the module that defines the step."
        yield from _run_check("steps", _steps(client, file, steps), cure)


def _print_checks(checks: list[Check]) -> None:
    for check in checks:
        echo(f"{check.status:<8} {check.name:<8} {check.message}", state=check.status)
        if check.cure:
            echo(f"{'':<17} {check.cure}")


def _run_check(name: str, checks: Iterator[Check], cure: str) -> list[Check]:
    """Collects what a generator finds. An error that it raises becomes a problem with this cure."""
    try:
        return list(checks)
    except ChordalError as error:
        return [Check(name, "problem", error.message, cure)]


def _redis(client: Client) -> Iterator[Check]:
    ledger = client.engine.ledger
    ledger.check_access()
    info = read_info(ledger.connection, "server", "memory", "replication")
    fleet.try_a_write(ledger)
    yield Check("redis", "ok", f"version {info.get('redis_version')} at {ledger.connection.address}")
    if client.settings.durability == "relaxed":
        message = "durability is relaxed, so a crash may lose writes and repeat effects"
        cure = "Set appendonly yes and appendfsync always, and unset CHORDAL_DURABILITY."
        yield Check("redis", "note", message, cure)
    elif client.settings.durability == "managed":
        yield Check("redis", "note", "durability is managed, so Chordal trusts the service to lose no write")
    elif int(info.get("connected_slaves", 0)) and not ledger.connection.may_fail_over:
        message = "it has a replica, which may lack acknowledged writes"
        cure = "Let nothing promote it automatically, or else use Sentinel and a sentinel:// URL."
        yield Check("redis", "note", message, cure)
    if not int(info.get("maxmemory", 0)) and not ledger.settings.local:
        message = "maxmemory is not set, so Redis may be killed for its size before new runs are refused"
        yield Check("redis", "note", message, "Set maxmemory to half of the memory that Redis may use.")
    used, most = memory_use(info)
    if most and used > FULL * most:
        message = f"{used >> 20} of its {most >> 20} MB are used, so new runs are refused"
        cure = "Raise maxmemory, or set CHORDAL_STORE so that finished runs leave it."
        yield Check("redis", "problem", message, cure)


def _replicas(ledger: Ledger) -> Iterator[Check]:
    if (state := read_replication(ledger.connection)) is None:
        return
    found = f"{state.live_replicas} of {plural(state.known_replicas, 'replica')}"
    place = "" if state.hash_slot is None else f" has hash slot {state.hash_slot}, and"
    message = f"the primary at {state.primary}{place} has {found} in step"
    forget = "SENTINEL RESET" if state.kind == "sentinel" else "CLUSTER FORGET"
    cure = f"Start the replicas that are down. If one is gone for good, replace it and use {forget}."
    if state.shortage:
        yield Check("replicas", "problem", state.shortage, cure)
    elif state.needed_replicas and state.live_replicas <= state.needed_replicas:
        is_down = state.live_replicas < state.known_replicas
        message += ", so work will wait if another host is lost"
        yield Check("replicas", "note", message, cure if is_down else "Add a replica.")
    elif not state.known_replicas:
        yield Check("replicas", "note", f"{message}, so nothing can take its place", "Add two replicas.")
    else:
        yield Check("replicas", "ok", message)
    if state.kind == "sentinel" and state.live_sentinels:
        message = f"{state.live_sentinels} of {plural(state.sentinels, 'Sentinel')} are watching it"
        cure = f"Start the Sentinels that are down. If one is gone for good, replace it and use {forget}."
        if state.live_sentinels < max(state.quorum, state.sentinels // 2 + 1):
            yield Check("sentinel", "problem", f"{message}, which is too few to promote a replica", cure)
        elif state.live_sentinels < state.sentinels:
            yield Check("sentinel", "note", message, cure)
        else:
            yield Check("sentinel", "ok", message)


def _store(client: Client) -> Iterator[Check]:
    if (store := client.engine.store.intended()) is None:
        cure = "Set CHORDAL_STORE on every worker to a shared folder or bucket."
        yield Check("store", "note", "there is none, so finished runs and large values stay in Redis", cure)
    else:
        try_writing(store)
        yield Check("store", "ok", f"{store!r} can be written")


def _witness(ledger: Ledger) -> Iterator[Check]:
    notes = check_witness(ledger.settings)
    yield from (Check("witness", "note", note) for note in notes)
    if not notes:
        yield Check("witness", "ok", "lock files can be kept on this host")


def _workers(ledger: Ledger) -> Iterator[Check]:
    workers = surviving_workers(ledger)
    served = {whole_queue(queue) for worker in workers for queue in worker.queues}
    if workers:
        slots = plural(sum(worker.slots for worker in workers), "slot")
        message = f"{plural(len(workers), 'worker')} with {slots} on {', '.join(sorted(served))}"
        yield Check("workers", "ok", message)
    elif ledger.settings.local:
        yield Check("workers", "ok", "none is running; `chordal run` and `chordal up` start their own")
    else:
        yield Check("workers", "problem", "none is running", "Start one: chordal worker --steps MODULE")
    for queue in sorted({whole_queue(lane.queue) for lane in queues.lanes(ledger)} - served):
        if queues.load(ledger, queue):
            cure = f"Start one: chordal worker --steps MODULE -Q {queue}"
            yield Check("workers", "problem", f"work waits on queue {queue!r}, which has no worker", cure)
    waiting = {
        (lane.queue, request) for lane, use in queues.in_use(ledger).items() for request in use.requests
    }
    for queue, request in sorted(waiting):
        if lack := unmet(whole_queue(queue), request, [worker for worker in workers if worker.serves(queue)]):
            yield Check("workers", "problem", f"work waits for {lack}", LARGER_WORKER)


def _timers(ledger: Ledger) -> Iterator[Check]:
    if (lag := timers.lag(ledger)) > ledger.settings.lease:
        cure = "Start a worker, or `chordal reconciler`."
        yield Check("timers", "problem", f"one fell due {duration(lag)} ago", cure)


def _stuck_runs(client: Client) -> Iterator[Check]:
    lacking: dict[str, str] = {}
    for listed in islice(list_runs(client.engine.ledger, "running"), _RUNS_EXAMINED):
        for reason in Run(client, listed.run).waiting_for():
            if reason.startswith("a worker") and "that has step" in reason:
                lacking.setdefault(reason, listed.run)
    for reason, run_id in lacking.items():
        cure = "Start a worker with --steps naming the module that defines it."
        yield Check("steps", "problem", f"run {run_id!r} waits for {reason}", cure)


def _effects(ledger: Ledger) -> Iterator[Check]:
    if count := sum(indexes.sizes(ledger, "effects", "conflicts")):
        cure = "`chordal effects` lists them, with how to settle each."
        yield Check("effects", "note", f"{count:,} unsettled", cure)
    else:
        yield Check("effects", "ok", "none is unsettled")


def _steps(client: Client, file: str, modules: Sequence[str]) -> Iterator[Check]:
    nodes, workers = client.documents.prepare(find_document(file)).working_nodes, client.workers()
    if modules or not workers:
        registry = import_steps(with_own_steps(modules, file))
        check_steps(nodes, registry.names(), registry.non_idempotent(), "no module given with --steps has it")
    else:
        client.admission.check_served(nodes, workers, strict=True)
        check_requests(client.engine.traits, nodes, workers, LARGER_WORKER)
    yield Check("steps", "ok", f"every step of {file} is there")
