"""Every use of the private parts of Celery and billiard.

Celery expects a process to have one app, set up from the environment. Here that app is the user's, if they
have one: Chordal's is never the current or the default app, and reads no `CELERY_*` variable.
The worker's modules are imported when first needed, as clients have no use for them.
"""

import ctypes
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import billiard
from celery import Celery, _state, platforms, signals
from celery.app.log import Logging
from celery.app.utils import Settings

from chordal.engine.dispatch.compatibility import require

TASK_CONSUMER = "celery.worker.consumer.tasks:Tasks"
"""The bootstep that opens the channel on which a worker takes messages."""
_URLS = ("broker_url", "broker_read_url", "broker_write_url", "result_backend")
_TRIES_TO_START = 4
_SPARE_PROCESSES = 1
_TIME_TO_END = 0.5
_PR_SET_PDEATHSIG = 1
_retirement_checks: list[Callable[[], bool]] = []


class _OwnSettings(Settings):  # type: ignore[misc]
    """Reads the URLs from the settings alone. Celery's own class prefers a variable to each."""

    broker_url = broker_read_url = broker_write_url = property(lambda self: self["broker_url"])
    result_backend = property(lambda self: self["result_backend"])


class _OwnLogging(Logging):  # type: ignore[misc]
    """Leaves logging to Chordal. Celery's set-up reads and overwrites the `CELERY_LOG_*` variables."""

    def setup(self, *arguments: Any, **options: Any) -> bool:
        logging.captureWarnings(True)
        return True


class IsolatedApp(Celery):  # type: ignore[misc]
    _redis_class: type | None = None

    def __init__(self, name: str) -> None:
        require("celery", Celery, "_task_from_fun", "set_current", "set_default")
        require("celery", Settings, *_URLS)
        loader = "celery.loaders.app:AppLoader"
        super().__init__(name, loader=loader, log=_OwnLogging, set_as_current=False, fixups=[])
        require("celery", self, "_conf")
        object.__setattr__(self._conf, "__class__", _OwnSettings)
        self.config_from_object({"task_protocol": 2})  # With no source, CELERY_CONFIG_MODULE is the source.

    def connect_through(self, broker_class: type, redis_class: type) -> None:
        """Has the broker use that kombu connection, and the result backend that Redis connection."""
        require("celery", Celery, "_get_backend")
        require("celery", self.amqp, "Connection")
        self.amqp.Connection, self._redis_class = broker_class, redis_class

    def _get_backend(self) -> Any:
        """Celery's own reads every installed package's entry points, in each thread that sends a message."""
        from celery.backends.redis import RedisBackend

        backend = RedisBackend(app=self, url=self.conf.result_backend.removeprefix("redis+"))
        if self._redis_class:
            backend.connparams["connection_class"] = self._redis_class
        return backend

    def set_current(self) -> None:
        """Does nothing."""

    def set_default(self) -> None:
        """Does nothing."""

    def _task_from_fun(self, fun: Callable[..., Any], **options: Any) -> Any:
        """Leaves out the user's tasks, which Celery adds to every app in the process."""
        if str(fun.__module__).startswith(("celery.", "chordal_workers.")):
            return super()._task_from_fun(fun, **options)
        return None


def set_chord_size(app: Celery, chord_id: str, size: int) -> None:
    """Lets a chord's members be sent in one batch, which `chord.apply_async` does not do."""
    app.backend.set_chord_size(chord_id, size)


def hide_variables() -> dict[str, str]:
    """Takes the `CELERY_*` variables out of this process's environment, and returns them."""
    return {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("CELERY_")}


def load_worker_modules() -> None:
    """Imports what a worker needs, and raises `Incompatible` if a part that is used here has gone.

    Call it before any thread starts: it hides the variables that these modules read as they are imported.
    """
    hidden = hide_variables()
    try:
        from billiard import pool, reduction, spawn
        from celery.app import trace
        from celery.apps.worker import Worker
        from celery.backends.redis import RedisBackend
        from celery.concurrency import prefork
        from celery.worker import state
    finally:
        os.environ.update(hidden)
    require("billiard", pool, "EX_RECYCLE")
    require("billiard", pool.Worker, "_make_child_methods")
    require("billiard", reduction, "DupFd")
    require("billiard", spawn, "get_preparation_data")
    require("celery", _state, "_tls", "default_app", "push_current_task", "pop_current_task")
    require("celery", trace, "setup_worker_optimizations", "build_tracer")
    require("celery", Worker, "install_platform_tweaks")
    require("celery", RedisBackend, "set_chord_size")
    require("celery", prefork, "WORKER_SIGRESET", "WORKER_SIGIGNORE")
    require("celery", prefork.TaskPool, "Pool", "task_join_will_block", "num_processes")
    require("celery", prefork.TaskPool.Pool, "_event_process_exit")
    require("celery", state, "reserved_requests", "active_requests", "task_ready", "reset_state")


def default_to_users_app() -> None:
    """Gives every thread the app that the user's modules made, as their own Celery worker would."""
    if _state._tls.current_app is not None:
        _state._tls.current_app.set_default()


@contextmanager
def no_current_task() -> Iterator[None]:
    """Hides Chordal's task, which a task that a step sends would otherwise take for its parent."""
    task = _state.pop_current_task()
    try:
        yield
    finally:
        _state.push_current_task(task)


class _ResultCounter:
    """Stands in for the pool's shared counter, whose lock is a named semaphore that outlasts a kill.

    Only the worker's main thread writes to it, so it needs no lock.
    """

    def __init__(self, kind: str) -> None:
        self._shared = billiard.RawValue(kind)

    @property
    def value(self) -> int:
        return int(self._shared.value)

    @value.setter
    def value(self, count: int) -> None:
        self._shared.value = count

    def get_lock(self) -> AbstractContextManager[None]:
        return nullcontext()


def default_start_method() -> str:
    """`spawn` on macOS, whose own libraries crash in a forked process, and otherwise `fork`."""
    return str(billiard.get_start_method())


def prefork_pool(
    start_method: str,
    load_app: Callable[[], Celery],
    give_up: Callable[[], None],
    busy_pids: Callable[[], set[int]] | None,
) -> type:
    """Celery's prefork pool, each of whose processes calls `load_app` and then serves that app's tasks.

    `give_up` is called if they keep dying before they are ready, as Celery would replace them for ever.
    With `busy_pids`, which tells the processes that are at work, they are started only as tasks need them.
    """
    from celery.concurrency.prefork import TaskPool

    # The pool's shared memory is unlinked at once, but a folder made for it would outlast the worker.
    multiprocessing.current_process()._config["tempdir"] = tempfile.gettempdir()  # type: ignore[attr-defined]

    _leave_start_method_alone()
    unready = billiard.RawValue("i")  # How many have been started since one was last ready.

    class PoolContext(type(billiard.get_context(start_method))):  # type: ignore[misc]
        Value = _ResultCounter

    class Processes(TaskPool.Pool):  # type: ignore[misc]
        def _event_process_exit(self, hub: Any, process: Any) -> None:
            """A process closes its files just before it ends. Celery would then not look again for 5 s."""
            deadline = time.monotonic() + _TIME_TO_END
            while process.exitcode is None and time.monotonic() < deadline:
                time.sleep(0.001)
            super()._event_process_exit(hub, process)

    class Pool(TaskPool):  # type: ignore[misc]
        task_join_will_block = False  # A step may wait for the user's task, which runs on other workers.

        def did_start_ok(self) -> bool:
            """A first process that dies is replaced like any other. Celery would stop with a traceback."""
            return True

        def Pool(
            self, *, processes: int, initializer: Any, initargs: tuple[Celery, str], **options: Any
        ) -> Any:
            def count(sender: Any, **_: Any) -> None:
                unready.value += 1
                if unready.value > _TRIES_TO_START * sender._processes:
                    give_up()

            signals.worker_before_create_process.connect(count, weak=False)
            own = {"initializer": _start_pool_process, "initargs": (load_app, initargs[1], unready)}
            at_first = min(processes, 1 + _SPARE_PROCESSES) if busy_pids else processes
            return Processes(processes=at_first, context=PoolContext(), **own, **options)

    class GrowingPool(Pool):
        @property
        def num_processes(self) -> int:
            """The consumer takes a message whenever it has fewer than this."""
            return int(max(self.limit, self._pool._processes))

        def apply_async(self, *arguments: Any, **options: Any) -> Any:
            if busy_pids and (running := self._pool._processes) < self.limit:
                tasks = counted_tasks()
                at_work = len(tasks) + len(busy_pids().difference(tasks.values()))
                if (more := min(at_work + _SPARE_PROCESSES, self.limit) - running) > 0:
                    self.grow(more)
                    self.maintain_pool()
            return super().apply_async(*arguments, **options)

    return GrowingPool if busy_pids else Pool


def _leave_start_method_alone() -> None:
    """Stops billiard setting it in a spawned process, which crashes if a `sitecustomize` did so first."""
    from billiard import spawn

    describe = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {k: v for k, v in describe(name).items() if k != "start_method"}


def _start_pool_process(load_app: Callable[[], Celery], hostname: str, unready: Any) -> None:
    """Takes the place of Celery's `process_initializer`, which makes the app the default one."""
    load_worker_modules()
    from celery.app import trace
    from celery.concurrency import prefork
    from celery.worker import state

    _die_with_parent()
    platforms.signals.reset(*prefork.WORKER_SIGRESET)
    platforms.signals.ignore(*prefork.WORKER_SIGIGNORE)
    platforms.set_mp_process_title("celeryd", hostname=hostname)
    _allow_child_processes()
    _check_before_each_task()
    app = load_app()
    app.loader.init_worker()
    app.log.setup()
    trace.setup_worker_optimizations(app, hostname)
    for name, task in app.tasks.items():
        task.__trace__ = trace.build_tracer(name, task, app.loader, hostname, app=app)
    state.reset_state()
    signals.worker_process_init.send(sender=hostname)
    unready.value = 0


def _die_with_parent() -> None:
    """Celery's `set_pdeathsig` loads a C parser for this, which takes longer than all the rest of a start."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _allow_child_processes() -> None:
    """A pool process is a daemon, which may have no children, and billiard tells `multiprocessing` so."""
    billiard.current_process()._config["daemon"] = False
    own: Any = multiprocessing.process
    own._current_process = process = own.BaseProcess(name="MainProcess")
    # Billiard's own kind of key cannot be handed to a process that `multiprocessing` spawns.
    process.authkey = os.urandom(32)


def retire_when(is_due: Callable[[], bool]) -> None:
    """Has this pool process leave, and be replaced, once `is_due` says so between two tasks."""
    _retirement_checks.append(is_due)


def _check_before_each_task() -> None:
    """Billiard's own limits know nothing of steps that go on after their task."""
    from billiard.pool import EX_RECYCLE

    worker = billiard.current_process()._target
    wait = worker.wait_for_job

    def wait_unless_retiring() -> Any:
        if any(is_due() for is_due in _retirement_checks):
            sys.exit(EX_RECYCLE)
        return wait()

    worker.wait_for_job = wait_unless_retiring


def hand_to_spawned(fd: int) -> Any:
    """While a pool process is being spawned: an object whose `detach()` gives it the descriptor."""
    from billiard import reduction

    return reduction.DupFd(fd)


def after_signals_are_set(worker: Any, then: Callable[[], None]) -> None:
    """Has `then` called once the worker has set its signal handlers, so that it can replace them."""
    celery_s_own = worker.install_platform_tweaks

    def install(worker: Any) -> None:
        before = signal.getsignal(signal.SIGUSR2)
        celery_s_own(worker)
        signal.signal(signal.SIGUSR2, before)  # CELERY_RDBSIG puts a debugger there.
        then()

    worker.install_platform_tweaks = install


def task_channel(consumer: Any) -> Any | None:
    """The channel on which a worker's consumer takes messages. There is none while Redis is away."""
    return consumer.task_consumer and consumer.task_consumer.channel


def consume_from(consumer: Any, queue: str) -> bool:
    """Has a connected consumer take messages from the queue too. False if it already does."""
    if consumer.task_consumer.consuming_from(queue):
        return False
    consumer.add_task_queue(queue)
    return True


def pool_pids(worker: Any) -> list[int]:
    pool = worker.pool._pool
    return [process.pid for process in pool._pool if process.exitcode is None] if pool else []


def counted_tasks() -> dict[Any, int | None]:
    """The tasks that this worker believes it has, each with the pool process that took it, if one has."""
    from celery.worker import state

    return {task: task.worker_pid for task in (*state.reserved_requests, *state.active_requests)}


def forget_task(task: Any) -> None:
    from celery.worker import state

    state.task_ready(task)
