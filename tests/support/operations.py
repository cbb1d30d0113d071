"""One operation of a built-in step, attempted and probed at chosen fences."""

import os
from unittest import mock

from msgspec.structs import replace

from chordal_shared import identities
from chordal_shared.model.plan import Resource
from chordal_shared.steps import resources
from chordal_shared.steps.context import Context
from chordal_shared.steps.targets import target_of
from support.performing import Bench, call_of


class Operation:
    """Operations with the same `seed` share an idempotency key."""

    def __init__(
        self, step, uri, config, inputs=None, *, credential=None, properties=None, seed="seed", **ports
    ):
        self.step, self.credential = step, credential
        self.resource = Resource(
            "remote",
            "service",
            uri=uri,
            properties=properties or {},
            credential_ref=credential and "REMOTE_LOGIN",
        )
        call = call_of(step, inputs, config=config, resources=[self.resource], **ports)
        self.call = replace(call, key_seed=seed)
        self.key = identities.idempotency_key(seed)
        self.reached_commit = False

    @property
    def contract(self):
        return self.step.contract_for(self.call.node.config)

    @property
    def target(self):
        return target_of(self.call.node, self.call.graph, self.call.inputs, self.key)

    def attempt(self, fence=1):
        return self._perform(replace(self.call, fence=fence, attempt=fence))

    def probe(self, fence=1):
        return self._perform(
            replace(self.call, fence=fence, probing=True, reached_commit=self.reached_commit)
        )

    def about_to_commit(self):
        self.reached_commit = True

    def run_bare(self, fence=1):
        """Without an attempt runner, which owns its process's output, so that threads can race."""
        resource = resources.ResolvedResource(
            uri=self.resource.uri, properties=self.resource.properties, credential=self.credential
        )
        context = Context(
            fence=fence,
            config=self.call.node.config,
            idempotency_key=self.key,
            resources={"remote": resource},
        )
        return self.step(context, **self.call.inputs)

    def _perform(self, call):
        own = [] if self.step.name.startswith("chordal.") else [self.step]
        bench = Bench(*own)
        bench.about_to_commit = self.about_to_commit
        with mock.patch.dict(os.environ, {"REMOTE_LOGIN": self.credential or ""}):
            return bench.runner.perform(call, bench)


def refusal(report):
    """The message of an attempt that must have done nothing."""
    assert report.ending == "declined", report
    return report.failure.message
