"""Looks for what would keep runs from finishing, and names the cure for each."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Literal

import click
import msgspec

from chordal.cli.documents import import_steps
from chordal.cli.options import fleet_options, json_option, open_client, steps_option
from chordal.cli.output import counted, duration, print_json, say
from chordal.client.client import Client
from chordal.engine.admission import FULL, check_steps
from chordal.history.listing import list_runs
from chordal.witness.deaths import check_witness
from chordal.witness.survivors import surviving_workers
from chordal_shared.errors import ChordalError
from chordal_shared.ledger.durability import memory_use, read_info
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.offers import Line, whole_queue
from chordal_shared.store.fleet import try_writing

_RUNS_EXAMINED = 20


class Check(msgspec.Struct, frozen=True):
    """A `note` is worth knowing, and stops nothing."""

    name: str
    status: Literal["ok", "note", "problem"]
    message: str
    cure: str | None = None


@click.command()
@click.argument("files", metavar="[FILE]...", nargs=-1, type=click.Path(readable=False))
@steps_option
@json_option
@fleet_options
def doctor(files: Sequence[str], steps: Sequence[str], as_json: bool) -> int:
    """Check Redis, the store, the workers and what runs are waiting for. Exits 1 on a problem.

    Given workflows, it also checks that the workers, or --steps, have every step that they name.
    """
    client = open_client()
    checks = _attempt("redis", partial(_redis, client), "Put that right in Redis, or check CHORDAL_URL.")
    if "engine" in vars(client):
        checks += _attempt(
            "store", partial(_store, client), "CHORDAL_STORE must be this fleet's, and writable, with room."
        )
        cure = "Set CHORDAL_WITNESS to a folder on a local disk that has room."
        checks += _attempt("witness", partial(_witness, client), cure)
        checks += [*_workers(client), *_timers(client), *_stuck_runs(client), *_effects(client)]
        for file in files:
            cure = "Correct the document, or start a worker with the module that defines the step."
            checks += _attempt("steps", partial(_steps, client, file, steps), cure)
    healthy = all(check.status != "problem" for check in checks)
    if as_json:
        print_json({"ok": healthy, "checks": checks})
    for check in () if as_json else checks:
        say(f"{check.status:<8} {check.name:<8} {check.message}", state=check.status)
        if check.cure:
            say(f"{'':<17} {check.cure}")
    return 0 if healthy else 1


def _attempt(name: str, examine: Callable[[], Iterator[Check]], cure: str) -> list[Check]:
    try:
        return list(examine())
    except ChordalError as error:
        return [Check(name, "problem", error.message, cure)]


def _redis(client: Client) -> Iterator[Check]:
    link = client.engine.ledger.connection
    client.engine.ledger.check_access()
    info = read_info(link, "server", "memory", "replication")
    _try_a_write(client.engine.ledger)
    yield Check("redis", "ok", f"version {info.get('redis_version')} at {link.address}")
    if client.settings.durability == "relaxed":
        cure = "Set appendonly yes and appendfsync always, and unset CHORDAL_DURABILITY."
        yield Check(
            "redis", "note", "durability is relaxed, so a crash may lose writes and repeat effects", cure
        )
    elif int(info.get("connected_slaves", 0)):
        message = "it has a replica, which may lack acknowledged writes"
        cure = "Let nothing promote it automatically, and treat promoting it as a restore from a backup."
        yield Check("redis", "note", message, cure)
    if not int(info.get("maxmemory", 0)) and not client.engine.ledger.settings.local:
        message = "maxmemory is not set, so Redis may be killed for its size before new runs are refused"
        yield Check("redis", "note", message, "Set maxmemory to half of the memory that Redis may use.")
    used, most = memory_use(info)
    if most and used > FULL * most:
        message = f"{used >> 20} of its {most >> 20} MB are used, so new runs are refused"
        yield Check(
            "redis",
            "problem",
            message,
            "Raise maxmemory, or set CHORDAL_STORE so that finished runs leave it.",
        )


def _try_a_write(ledger: Ledger) -> None:
    """Redis may answer and yet take no writes: for want of replicas, or as its own disk is full."""
    patience, ledger.connection.patience = ledger.connection.patience, 0
    try:
        ledger.connection.call("DEL", ledger.keys.staged("doctor"))
    finally:
        ledger.connection.patience = patience


def _store(client: Client) -> Iterator[Check]:
    store = client.engine.store.intended()
    if store is None:
        message = "there is none, so finished runs and large values stay in Redis"
        yield Check(
            "store", "note", message, "Set CHORDAL_STORE on every worker to a shared folder or bucket."
        )
        return
    try_writing(store)
    yield Check("store", "ok", f"{store!r} can be written")


def _witness(client: Client) -> Iterator[Check]:
    notes = check_witness(client.engine.ledger.settings)
    yield from (Check("witness", "note", note) for note in notes)
    if not notes:
        yield Check("witness", "ok", "lock files can be kept on this host")


def _workers(client: Client) -> Iterator[Check]:
    ledger = client.engine.ledger
    local = ledger.settings.local
    workers = surviving_workers(ledger)
    served = {whole_queue(queue) for worker in workers for queue in worker.queues}
    if workers:
        slots = counted(sum(worker.slots for worker in workers), "slot")
        yield Check(
            "workers", "ok", f"{counted(len(workers), 'worker')} with {slots} on {', '.join(sorted(served))}"
        )
    elif local:
        yield Check("workers", "ok", "none is running; `chordal run` and `chordal up` start their own")
    else:
        yield Check("workers", "problem", "none is running", "Start one: chordal worker --steps MODULE")
    for queue in sorted(
        {
            whole_queue(Line.named(line).queue)
            for line in ledger.connection.call("SMEMBERS", ledger.keys.lines)
        }
        - served
    ):
        if ledger.connection.call("SCARD", ledger.keys.load(queue)):
            cure = f"Start one: chordal worker --steps MODULE -Q {queue}"
            yield Check("workers", "problem", f"work waits on queue {queue!r}, which has no worker", cure)


def _timers(client: Client) -> Iterator[Check]:
    ledger = client.engine.ledger
    first = ledger.connection.call(
        "ZRANGE", ledger.keys.timers, "1", "+inf", "BYSCORE", "LIMIT", 0, 1, "WITHSCORES"
    )
    if first and (late := ledger.now() - float(first[1]) / 1000) > ledger.settings.lease:
        yield Check(
            "timers",
            "problem",
            f"one fell due {duration(late)} ago",
            "Start a worker, or `chordal reconciler`.",
        )


def _stuck_runs(client: Client) -> Iterator[Check]:
    from chordal.client.run import Run

    lacking: dict[str, str] = {}
    for listed in islice(list_runs(client.engine.ledger, "running"), _RUNS_EXAMINED):
        for reason in Run(client, listed.run).waiting_for():
            if reason.startswith("a worker") and "that has step" in reason:
                lacking.setdefault(reason, listed.run)
    for reason, run_id in lacking.items():
        cure = "Start a worker with --steps naming the module that defines it."
        yield Check("steps", "problem", f"run {run_id!r} waits for {reason}", cure)


def _effects(client: Client) -> Iterator[Check]:
    keys = client.engine.ledger.keys
    count = sum(
        client.engine.ledger.connection.batch(
            [("ZCARD", keys.index(name)) for name in ("effects", "conflicts")]
        )
    )
    if count:
        yield Check(
            "effects",
            "note",
            f"{count:,} unsettled",
            "`chordal effects` lists them, with how to settle each.",
        )
    else:
        yield Check("effects", "ok", "none is unsettled")


def _steps(client: Client, file: str, modules: Sequence[str]) -> Iterator[Check]:
    nodes, workers = client.documents.prepare(file).working_nodes, client.workers()
    if modules or not workers:
        registry = import_steps(modules)
        check_steps(nodes, registry.names(), registry.non_idempotent(), "no module given with --steps has it")
    else:
        client.admission.check_served(nodes, workers, strict=True)
    yield Check("steps", "ok", f"every step of {file} is there")
