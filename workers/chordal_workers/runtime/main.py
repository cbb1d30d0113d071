"""Starts a worker: checks the fleet, says what it serves, and hands over to Celery."""

import gc
import logging
import os
import re
import resource
import secrets
import socket
import warnings
from collections.abc import Sequence
from contextlib import suppress

from celery.signals import worker_ready

from chordal.engine.dispatch import celery_internals, kombu_internals
from chordal.engine.dispatch.local_queues import command_queue
from chordal.engine.logs import set_up_logging
from chordal.engine.starting import once_redis_answers
from chordal.engine.traits import describe_steps
from chordal.language.document.datatypes import BadAttribute, queue_name
from chordal.language.document.signing import read_trusted_keys
from chordal.local.forking import may_fork
from chordal.maintenance.monitoring.reporting import require_extras
from chordal.witness.deaths import LockFile, Witness, check_witness, folder_of
from chordal.witness.processes import Location, container_ends_with_this_process
from chordal_shared.errors import Unavailable
from chordal_shared.ledger.keys import LEDGER_FORMAT
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.workers import WorkerInfo, announce, live_workers
from chordal_shared.policy import load_policy
from chordal_shared.resources import available, request_of
from chordal_shared.settings import BadSetting, Settings
from chordal_shared.steps.registry import Registry, load_steps
from chordal_shared.steps.traits import version_of
from chordal_shared.store.fleet import FleetStore
from chordal_workers.attempt.capture import CAPTURE
from chordal_workers.executor.slot_table import SlotTable
from chordal_workers.runtime.consumer import ConsumerMonitor
from chordal_workers.runtime.fork_safety import ForkSafety
from chordal_workers.runtime.keeper_process import KeeperProcess
from chordal_workers.runtime.preloading import preload_for
from chordal_workers.runtime.shutdown import Drain
from chordal_workers.runtime.spawn import ProcessState, prepare_to_spawn
from chordal_workers.runtime.tasks import ParentWorker, make_worker_app

log = logging.getLogger("chordal.worker")

_MANY_FILES = 65_536


def preload() -> None:
    """Loads what a worker needs whatever its settings. Local mode calls it before those are known."""
    celery_internals.load_worker_modules()


def serve(settings: Settings, steps: Sequence[str], concurrency: int, queues: tuple[str, ...]) -> int:
    """Runs a worker until it is told to stop, and returns its exit status."""
    set_up_logging(settings)
    require_extras(settings)
    _allow_many_files()
    _check_queues(queues)
    queues = tuple(command_queue(queue, settings.crew) for queue in queues)
    table = SlotTable.create(concurrency)
    keeper = KeeperProcess(table, fork=may_fork(settings))
    celery_internals.load_worker_modules()
    kombu_internals.check()
    for note in check_witness(settings):
        log.warning("%s", note)
    ledger = once_redis_answers(settings, lambda: Ledger.open(settings))
    initial = ProcessState.capture()
    fork_safety = ForkSafety()
    with CAPTURE.importing_steps():
        registry = load_steps(steps, settings)
    preload_for(registry)
    start_method = settings.start_method or _choose_start_method(fork_safety)
    worker = _describe(settings, registry, concurrency, queues)
    once_redis_answers(settings, lambda: _join_fleet(ledger, worker, registry))
    parent = _become_parent(ledger, worker, table, keeper.link)
    # The keeper gets whatever the steps' modules have added, such as the store's credentials.
    keeper.supervise(worker, os.environ | settings.to_environment())
    app = make_worker_app(ledger, registry, parent)
    load_app = (lambda: app) if start_method == "fork" else prepare_to_spawn(initial, settings, steps, parent)
    ConsumerMonitor(ledger, worker, parent.table).attach(app)

    def give_up(processes: str) -> None:
        drain.give_up(f"{processes} keep dying before they are ready")

    def before_the_first_message(**_: object) -> None:
        if keeper.wait_until_up():
            log.info("worker %s is ready: %s slots on %s", worker.name, concurrency, ", ".join(queues))
        else:
            give_up("keepers")

    worker_ready.connect(before_the_first_message, weak=False)
    warnings.filterwarnings("ignore", "You're running the worker with superuser")
    # A command's own worker is there for one run, which may well not need every slot.
    busy_pids = table.busy_pids if settings.crew else None
    celery = app.Worker(
        hostname=worker.celery_name,
        concurrency=concurrency,
        queues=queues,
        pool_cls=celery_internals.prefork_pool(start_method, load_app, lambda: give_up("slots"), busy_pids),
        without_gossip=True,
        without_mingle=True,
        quiet=True,
    )
    drain: Drain = Drain(celery, ledger, worker.name, parent.table)
    celery_internals.after_signals_are_set(celery, drain.take_over_signals)
    gc.freeze()  # The slots share these objects, and need never look through them for garbage.
    celery.start()
    return int(celery.exitcode or 0)


def _allow_many_files() -> None:
    """Each waiting step may hold a connection, and the usual limit is 1,024 descriptors."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MANY_FILES if most == resource.RLIM_INFINITY else min(most, _MANY_FILES)
    if 0 <= allowed < wanted:
        with suppress(ValueError):  # macOS has a lower limit than the one that it states.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))


def _choose_start_method(fork_safety: ForkSafety) -> str:
    if (method := celery_internals.default_start_method()) == "fork" and (obstacle := fork_safety.obstacle()):
        log.info(
            "importing the steps %s, which cannot be forked, so each slot imports them for itself; "
            "CHORDAL_START_METHOD=fork would share their memory all the same",
            obstacle,
        )
        return "spawn"
    return method


def _check_queues(queues: tuple[str, ...]) -> None:
    for queue in queues:
        try:
            queue_name(queue)
        except BadAttribute as problem:
            raise BadSetting(f"-Q {queue!r}: a queue's name {problem}") from None


def _describe(
    settings: Settings, registry: Registry, concurrency: int, queues: tuple[str, ...]
) -> WorkerInfo:
    host = re.sub(r"[^\w.-]", "-", socket.gethostname())[:100]
    return WorkerInfo(
        name=f"{host}:{os.getpid()}-{secrets.token_hex(2)}",
        queues=queues,
        slots=concurrency,
        steps=tuple(registry.names()),
        non_idempotent=tuple(registry.non_idempotent()),
        policy=load_policy(settings),
        has_store=settings.store is not None,
        requires_signatures=settings.require_signatures,
        trusted_keys=read_trusted_keys(settings.trusted_keys),
        ledger_format=LEDGER_FORMAT,
        resources=request_of(settings.cpus, settings.memory).over(available()),
        versions={step.name: version_of(step) for step in registry.loaded()},
    )


def _join_fleet(ledger: Ledger, worker: WorkerInfo, registry: Registry) -> None:
    ledger.check_access()
    without = next((other for other in live_workers(ledger) if not other.has_store), None)
    if worker.has_store and without is not None:
        raise Unavailable(
            f"worker {without.name} has no CHORDAL_STORE, so it could not read what this one stores; "
            "stop the workers that have none first",
            code="CH-1013",
        )
    store = FleetStore(ledger)
    store.join()
    # Before any message is taken, so that a restore is noticed before anything is sent.
    store.check_mark()
    Witness(ledger).report()
    describe_steps(ledger, registry)
    announce(ledger, worker)


def _become_parent(ledger: Ledger, worker: WorkerInfo, table: SlotTable, link: socket.socket) -> ParentWorker:
    """Takes the worker's own lock file, and gathers what it shares with its slots."""
    folder = folder_of(ledger)
    location, ends_container = Location.here(folder), container_ends_with_this_process(ledger.settings.local)
    LockFile(folder / worker.name, location, ends_container=ends_container)
    return ParentWorker(os.getpid(), worker, table, folder, location, link)
