"""Commands that run the long-lived parts of a fleet, or all of them together on one machine."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NoReturn

import click

from chordal.cli.local_workers import FEWEST_SLOTS
from chordal.cli.options import (
    CONCURRENCY,
    combined,
    current_settings,
    fleet_options,
    open_client,
    steps_option,
)
from chordal.cli.output import echo, echo_err
from chordal.cli.program import stop_on_signals
from chordal.local.processes import GuardedProcess, spawn_guard
from chordal.local.stack import LocalStack

queue_option = click.option(
    "-Q", "--queue", "queues", metavar="QUEUE", multiple=True,
    help="A queue to serve. May be repeated.  [default: default]",
)  # fmt: skip

slot_options = combined(
    click.option(
        "--async-slots", type=int, metavar="N",
        help="How many async or threaded steps each process holds at once.  [default: 100]",
    ),
    click.option("--max-tasks-per-child", type=int, metavar="N", help="Replace a process after N attempts."),
    click.option(
        "--max-memory-per-child", metavar="SIZE",
        help="Replace a process that has grown past SIZE, such as 2G. A bare number is in kilobytes.",
    ),
    click.option(
        "--cpus", type=float, metavar="N",
        help="The CPUs that steps' requests are fitted into.  [default: the container's or the host's]",
    ),
    click.option("--memory", metavar="SIZE", help="Likewise the memory, such as 16G."),
)  # fmt: skip
"""Each of these is a setting."""


@click.command()
@steps_option
@click.option(
    "-c", "--concurrency", type=CONCURRENCY, metavar="N", help="How many processes.  [default: the CPUs]"
)
@queue_option
@slot_options
@fleet_options
def worker(steps: Sequence[str], concurrency: int | None, queues: Sequence[str], **flags: Any) -> NoReturn:
    """Serve steps. SIGTERM lets those that are running finish, and then stops it.

    With no URL it joins local mode, and keeps its Redis going.
    """
    settings = current_settings(**flags)
    if settings.url is None:
        stack = click.get_current_context().with_resource(LocalStack(settings))
        os.set_inheritable(stack.users_lock, True)
        settings = stack.settings
    arguments = [*(f"--steps={module}" for module in steps), *(f"--queue={queue}" for queue in queues)]
    arguments += [f"--concurrency={concurrency}"] if concurrency else []
    # The worker takes this process's place, so that signals reach it.
    command = [sys.executable, "-P", "-m", "chordal_workers", *arguments]
    os.execve(sys.executable, command, os.environ | settings.to_environment())


@click.command()
@click.option(
    "--metrics-port", type=click.IntRange(1, 65535), help="Serve Prometheus metrics, with no login."
)
@click.option("--metrics-address", default="127.0.0.1", show_default=True, help="Where to serve them.")
@fleet_options
def reconciler(metrics_port: int | None, metrics_address: str) -> None:
    """Fire timers and recover lost work, running no steps. Every worker does this too.

    A fleet that scales to no workers needs one.
    """
    import logging

    from chordal.engine.dispatch.publisher import CeleryPublisher
    from chordal.engine.engine import Engine, whoami
    from chordal.engine.logs import set_up_logging
    from chordal.engine.starting import once_redis_answers
    from chordal.maintenance.heartbeat import Heartbeat
    from chordal.maintenance.service import Service
    from chordal.witness.deaths import check_witness
    from chordal_shared.ledger.ledger import Ledger

    log = logging.getLogger("chordal.reconciler")
    stop_on_signals()
    with suppress(KeyboardInterrupt):
        settings = current_settings()
        set_up_logging(settings)
        if settings.url is None:
            settings = click.get_current_context().with_resource(LocalStack(settings)).settings
        for note in check_witness(settings):
            log.warning("%s", note)
        ledger = once_redis_answers(settings, lambda: Ledger.open(settings, patience=1.0))
        engine = Engine(ledger, CeleryPublisher(settings), f"reconciler {whoami()}")
        for step in (ledger.check_access, engine.store.join, engine.store.check_mark):
            once_redis_answers(settings, step)
        if metrics_port:
            from chordal.maintenance.monitoring.metrics import serve_metrics

            serve_metrics(ledger, metrics_address, metrics_port)
        service = once_redis_answers(settings, lambda: Service(engine))
        click.get_current_context().call_on_close(service.stopping.set)
        heartbeat = Heartbeat(settings, "reconciler")
        service.start()
        log.info("the reconciler is ready")
        while True:
            swept_at = service.swept_at
            time.sleep(0.25)
            if service.swept_at > swept_at:
                heartbeat.beat()


@click.command()
@steps_option
@click.option(
    "-c", "--concurrency", type=CONCURRENCY, metavar="N", default=FEWEST_SLOTS,
    help="How many processes.  [default: 8]",
)  # fmt: skip
@queue_option
@click.option(
    "--port", type=click.IntRange(0, 65535), default=5555, metavar="P", help="Flower's port.  [default: 5555]"
)
@click.option("--reload", is_flag=True, help="Start the worker again whenever a Python file is edited.")
@click.option("--no-flower", is_flag=True, help="Leave Flower out.")
@slot_options
@fleet_options
def up(
    steps: Sequence[str],
    concurrency: int,
    queues: Sequence[str],
    port: int,
    reload: bool,
    no_flower: bool,
    **flags: Any,
) -> None:
    """Keep local mode's Redis, workers and Flower going until Ctrl-C.

    Commands and clients that use the same CHORDAL_HOME attach to them.
    """
    stop_on_signals()
    with LocalStack(current_settings(**flags)) as stack, suppress(KeyboardInterrupt):
        start = partial(stack.start_workers, steps, concurrency, queues, show_logs=True)
        start()
        dashboard = None if no_flower else _start_flower(stack, port)
        try:
            from chordal_shared.ledger.ledger import Ledger

            serving = stack.await_worker(Ledger.open(stack.settings))
            with _reloading(stack, steps, start) if reload else nullcontext(partial(time.sleep, 0.2)) as wait:
                echo(f"Chordal is up: {serving.slots} slots on {', '.join(serving.queues)}. Ctrl-C stops it.")
                sys.stdout.flush()
                _watch(stack, dashboard, wait)
        finally:
            if dashboard:
                dashboard.kill()


def _start_flower(stack: LocalStack, port: int) -> GuardedProcess:
    """Starts Flower under a guard, as a worker is, so that it ends however this command does."""
    start = partial(spawn_guard, "chordal", ["flower", f"--port={port}"])
    return GuardedProcess(start, stack.settings, stack.users_lock, None)


@contextmanager
def _reloading(
    stack: LocalStack, steps: Sequence[str], start: Callable[[], GuardedProcess]
) -> Iterator[Callable[[], None]]:
    from chordal.local.reloading import Reloader

    with Reloader(stack, steps, start, echo_err) as reloader:
        yield reloader.look


def _watch(stack: LocalStack, flower: GuardedProcess | None, wait: Callable[[], None]) -> NoReturn:
    while True:
        stack.check()
        if flower and not flower.running:
            echo_err("Flower has stopped, and the workers carry on without it. --port gives it another port.")
            flower = None
        wait()


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=5555, show_default=True, help="0 picks one.")
@click.option("--address", default="127.0.0.1", show_default=True, help="Any but loopback needs a login.")
@click.option(
    "--allow-host", "hosts", metavar="NAME", multiple=True, help="A name that a proxy serves it under."
)
@click.option("--url-prefix", metavar="PATH", default="", help="Serve everything under this path.")
@click.option(
    "--user-header", metavar="NAME", help="Take the user's name from this header of a sign-on proxy."
)
@click.option(
    "--trust-proxy", "proxies", metavar="ADDRESS", multiple=True, help="That proxy's IP address or network."
)
@click.option(
    "--oauth",
    "provider",
    type=click.Choice(["github", "gitlab", "google", "okta"]),
    help="Sign people in with this provider, which Flower's own variables set up.",
)
@fleet_options
def flower(
    port: int,
    address: str,
    hosts: tuple[str, ...],
    url_prefix: str,
    user_header: str | None,
    proxies: tuple[str, ...],
    provider: str | None,
) -> None:
    """Serve Flower, with pages for runs, a JSON API and Prometheus metrics.

    The login is CHORDAL_FLOWER_AUTH=USER:PASSWORD, several separated by commas. With none, only this
    machine is served, and the pages and the API need the token in the link that is printed.

    CHORDAL_FLOWER_ROLES=USER:ROLE,... makes each user a viewer, an approver, an operator or an admin. Once
    any is set, the others are viewers.
    """
    from chordal.engine.logs import set_up_logging
    from chordal.engine.starting import once_redis_answers
    from chordal.web.access import Access
    from chordal.web.credentials import OAuth, SignOnProxy
    from chordal.web.server import serve

    settings = current_settings()
    proxy = SignOnProxy(user_header, proxies) if user_header is not None or proxies else None
    oauth = OAuth.from_environment(provider) if provider else None
    access = Access(settings, address, hosts, url_prefix, proxy, oauth)
    client = open_client(settings)
    set_up_logging(settings)
    once_redis_answers(settings, lambda: client.engine)
    serve(client, access, address, port, lambda link: print(f"Flower is at {link}", flush=True))
