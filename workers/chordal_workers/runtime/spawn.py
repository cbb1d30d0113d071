"""Slots that begin as fresh interpreters, and so must load all that a forked slot inherits."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from celery import Celery

from chordal.engine.dispatch.celery_internals import hide_variables
from chordal.engine.logs import set_up_logging
from chordal_shared.errors import ChordalError
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.settings import Settings
from chordal_shared.steps.registry import load_steps
from chordal_workers.attempt.capture import CAPTURE
from chordal_workers.executor.slot import until_available
from chordal_workers.runtime.tasks import ParentWorker, make_worker_app

log = logging.getLogger("chordal.worker")


class ProcessState(NamedTuple):
    """What the worker's process had before it imported the steps, which may have changed any of it."""

    directory: str
    environment: dict[str, str]
    path: list[str]

    @classmethod
    def capture(cls) -> "ProcessState":
        return cls(os.getcwd(), dict(os.environ), list(sys.path))

    def restore(self) -> None:
        os.chdir(self.directory)
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment)
        sys.path[:] = self.path


def prepare_to_spawn(
    initial: ProcessState, settings: Settings, steps: Sequence[str], parent: ParentWorker
) -> Callable[[], Celery]:
    """Returns what a spawned slot calls to get its app."""
    # Otherwise a file of the project's, such as `celery.py`, could be imported in place of a library.
    initial.restore()
    os.environ["PYTHONSAFEPATH"] = "1"
    hide_variables()  # A slot imports Celery before it restores the environment.
    return partial(_load_app, initial, settings, steps, parent)


def _load_app(
    initial: ProcessState, settings: Settings, steps: Sequence[str], parent: ParentWorker
) -> Celery:
    initial.restore()
    set_up_logging(settings)
    ledger = until_available(partial(Ledger.open, settings), "a new slot")
    try:
        with CAPTURE.importing_steps():
            registry = load_steps(steps, settings)
    except ChordalError as error:
        log.error("a slot could not start: %s %s", error.code, error.message)
        os._exit(2)
    return make_worker_app(ledger, registry, parent)
