"""Starts a worker: checks the fleet, says what it serves, and hands over to Celery."""

import gc
import logging
import multiprocessing
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from celery.signals import worker_ready

from chordal.dispatch.app import make_app
from chordal.document.datatypes import BadValue, queue_name
from chordal.document.signing import read_trusted_keys
from chordal.engine.crews import crew_queue
from chordal.observability.duties import require_extras
from chordal.observability.logs import set_up_logging
from chordal.sweeping.witness import Witness
from chordal_shared.errors import Unavailable
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.workers import WorkerInfo, announce, live_workers
from chordal_shared.policy import load_policy
from chordal_shared.settings import BadSetting, Settings
from chordal_shared.steps.registry import Registry, load_steps
from chordal_shared.store.fleet import FleetStore
from chordal_workers.worker.consuming import Consuming
from chordal_workers.worker.draining import Drain
from chordal_workers.worker.tasks import add_tasks

log = logging.getLogger("chordal.worker")


def serve(settings: Settings, steps: Sequence[str], concurrency: int, queues: tuple[str, ...]) -> int:
    set_up_logging(settings)
    require_extras(settings)
    _check_queues(queues)
    queues = tuple(crew_queue(queue, settings.crew) for queue in queues)
    ledger = Ledger.open(settings)
    registry = load_steps(steps, settings)
    worker = _describe(settings, registry, concurrency, queues)
    _join_fleet(ledger, worker)
    # The pool's shared memory is unlinked at once, but a folder made for it would outlast the worker.
    multiprocessing.current_process()._config["tempdir"] = tempfile.gettempdir()  # type: ignore[attr-defined]
    app = make_app(settings)
    add_tasks(app, ledger, registry, worker)
    Consuming(ledger, worker).attach(app)
    threading.Thread(target=_keep_a_keeper, args=(settings, worker), name="keeper", daemon=True).start()
    ready = f"worker {worker.name} is ready: {concurrency} slots on {', '.join(queues)}"
    worker_ready.connect(lambda **_: log.info(ready), weak=False)
    warnings.filterwarnings("ignore", "You're running the worker with superuser")
    host, _, process = worker.name.partition(":")
    celery = app.Worker(
        hostname=f"chordal-{process}@{host}",
        concurrency=concurrency,
        queues=queues,
        pool_cls="prefork",
        without_gossip=True,
        without_mingle=True,
        quiet=True,
    )
    Drain(celery, ledger, worker.name).take_over_signals()
    gc.freeze()  # The slots share these objects, and need never look through them for garbage.
    celery.start()
    return int(celery.exitcode or 0)


def _check_queues(queues: tuple[str, ...]) -> None:
    for queue in queues:
        try:
            queue_name(queue)
        except BadValue as problem:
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
    )


def _join_fleet(ledger: Ledger, worker: WorkerInfo) -> None:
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
    Witness(ledger).testify()
    announce(ledger, worker)


def _keep_a_keeper(settings: Settings, worker: WorkerInfo) -> None:
    command = [sys.executable, "-P", "-m", "chordal_workers.worker.keeper"]
    # A slot forked meanwhile would inherit the pipe that `Popen` waits on, and keep it open for good.
    starting = threading.Lock()
    os.register_at_fork(
        before=starting.acquire, after_in_parent=starting.release, after_in_child=starting.release
    )
    while True:
        with starting:
            keeper = subprocess.Popen(
                command, stdin=subprocess.PIPE, env={**os.environ, **settings.to_environment()}
            )
        assert keeper.stdin is not None
        with suppress(BrokenPipeError):
            os.write(keeper.stdin.fileno(), msgspec.json.encode(worker) + b"\n")
        keeper.wait()
        keeper.stdin.close()
        time.sleep(0.2)
