"""Performing a step as a worker would, with no ledger behind it."""

import asyncio
import logging
import signal
import sys
from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from chordal_shared.errors import EffectUnknown, StepError
from chordal_shared.model.attempt import Contract, Invocation
from chordal_shared.model.plan import Graph, Node, Port
from chordal_shared.settings import Settings
from chordal_shared.steps.registry import Registry
from chordal_shared.values import decode
from chordal_workers.attempt.interruption import Interrupted
from chordal_workers.attempt.redaction import SECRETS
from chordal_workers.attempt.runner import AttemptRunner


class Bench:
    """An attempt runner, and what its attempts would ask of a slot."""

    lock_fd = None

    def __init__(self, *steps, **settings):
        self.runner = AttemptRunner(Registry(steps, allow=["*"]), Settings(**settings))
        self.subcalls = []
        self.cancelling = False

    def cancelled(self):
        return self.cancelling

    def about_to_commit(self):
        pass

    def call(self, caller, request):
        return self._outputs(self.runner.perform(self._invocation(caller, request), self, caller))

    async def call_async(self, caller, request, is_withdrawn):
        return self._outputs(await self.runner.perform_async(self._invocation(caller, request), self, caller))

    def _invocation(self, caller, request):
        name, impl, config, inputs, *_ = request
        self.subcalls.append((impl, name, inputs, config, self.runner.interruption.is_open))
        parent = caller.invocation
        node = replace(parent.node, impl=impl, config=config, inputs=(), outputs=())
        return replace(parent, node=node, inputs=inputs, key_seed=parent.key_seed + name)

    def _outputs(self, report):
        if report.ending == "declined":
            raise StepError(report.failure.message)
        if report.ending != "returned":
            raise EffectUnknown(report.failure.message)
        return outputs_of(report)

    def perform(self, step, inputs=None, **options):
        return self.runner.perform(call_of(step, inputs, **options), self)

    def start(self, invocation):
        """Performs it on the loop, and returns a future of its report."""
        return asyncio.run_coroutine_threadsafe(self.runner.perform_async(invocation, self), self.runner.loop)


def call_of(
    step, inputs=None, *, ports=None, outputs=None, resources=(), artifacts=(), probing=False, **fields
):
    """`ports` and `outputs` map names to types; a name that ends in `?` is optional."""
    node = Node(
        "work",
        "task",
        impl=getattr(step, "name", step),
        inputs=_ports(ports or dict.fromkeys(inputs or ())),
        outputs=_ports(outputs or {}),
        resources=tuple((each.id, each.id) for each in resources),
        artifacts=tuple((each.id, direction) for each, direction in artifacts),
        **fields,
    )
    graph = Graph(
        "flow",
        {"work": node},
        ("work",),
        resources={each.id: each for each in resources},
        artifacts={each.id: each for each, _ in artifacts},
    )
    return Invocation("run-1", "work", node, graph, 1, 1, "seed", dict(inputs or {}), Contract(), probing)


def perform(step, inputs=None, *, settings=None, **options):
    steps = [] if isinstance(step, str) else [step]
    return Bench(*steps, **(settings or {})).perform(step, inputs, **options)


@contextmanager
def interrupting(runner):
    """SIGUSR1 interrupts the step, as a slot's timeout does."""

    def handle(*_):
        if runner.interruption.is_open:
            raise Interrupted

    before = signal.signal(signal.SIGUSR1, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.fixture(autouse=True)
def forget_credentials():
    """A worker remembers credentials for life. The next test in this process must not."""
    factory, streams = logging.getLogRecordFactory(), (sys.stdout, sys.stderr)
    yield
    SECRETS.__init__()
    logging.setLogRecordFactory(factory)
    sys.stdout, sys.stderr = streams


def outputs_of(report):
    assert report.outputs is not None, report
    return {name: decode(data) for name, data in report.outputs.items()}


def _ports(types):
    return tuple(Port(name.rstrip("?"), kind, not name.endswith("?")) for name, kind in types.items())
