"""Runs typed workflows with their real steps, on the virtual fleet."""

from itertools import count

from chordal.testing.virtual import VirtualFleet
from chordal.testing.virtual_slot import VirtualSlot
from chordal_shared.settings import Settings
from chordal_shared.steps.definition import Step
from chordal_shared.steps.registry import Registry


class Stage:
    """A fleet that serves the steps of every workflow that is submitted to it, and any others given."""

    def __init__(self, *steps, **settings):
        self.fleet, self.registry = VirtualFleet(Settings(url="redis://memory", **settings)), Registry(steps)
        self.client, self._serial = self.fleet.client, count()

    def submit(self, flow, **inputs):
        self.serve(flow)
        return self.work(self.client.submit(flow, inputs))

    def serve(self, flow):
        pending = [self.client.documents.prepare(flow).types]
        while pending:
            compiled = pending.pop()
            pending += compiled.children.values()
            for callee in compiled.callees.values():
                if isinstance(callee, Step):
                    self.registry.add(callee)

    def slot(self):
        slot = VirtualSlot(self.fleet.engine(f"slot:{next(self._serial)}"), self.registry)
        slot.executor.message_received(self.fleet.messages.popleft())
        return slot

    def work(self, run):
        """Goes on until the run ends, or waits for something other than time."""
        for _ in range(10_000):
            if self.fleet.messages:
                self.slot().work()
            elif run.summary().result or not self.fleet.skip_to_next_timer():
                break
        return run


def result_of(flow, **inputs):
    return Stage().submit(flow, **inputs).result(0)
