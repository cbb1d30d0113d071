"""Random workflows, run by several slots whose reads and writes interleave.

RANDOM_GRAPHS=2000 makes it a long run. A seed need not fail every time: paces expire by the real clock.
"""

import os
import random
import sys
from collections import Counter
from functools import partial

import pytest

from chordal.rules import actions
from chordal.rules.graph import joins
from chordal.testing.simulation import Simulation
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.settings import Settings
from support.interleaving import Crowd
from support.lifecycle import assert_sound
from support.random_graphs import answer, draw, everything
from support.servers import RedisServer

SEEDS = range(int(os.environ.get("RANDOM_GRAPHS", 60)))
STEPS = ("task", "transform", "inference", "human")
SUCCESSES = ("SUCCEEDED", "SKIPPED")
ENDS = (*SUCCESSES, "FAILED", "CANCELLED")


@pytest.fixture(scope="module")
def link():
    with RedisServer(appendonly="no") as server:
        yield Ledger.open(Settings(url=server.url, durability="relaxed")).connection


@pytest.fixture
def seed(request, monkeypatch):
    """Every other seed has tiny batches, and treats each join as a wide one."""
    if request.param % 2:
        monkeypatch.setattr(joins, "_FEW_SOURCES", 1)
        for name, module in list(sys.modules.items()):
            if name.startswith("chordal.rules.") and hasattr(module, "MOST_IN_A_WRITE"):
                monkeypatch.setattr(module, "MOST_IN_A_WRITE", 2)
    return request.param


def play(seed, link, drawn, script, disturb=lambda crowd, run: []):
    link.call("FLUSHALL")
    crowd = Crowd(seed, link, Settings(url="redis://unused", lease=2.0), script)
    has_source = b'type="source"' in drawn.path.read_bytes()
    run = crowd.client.submit(drawn.path, {"v": 1} if has_source else {})
    crowd.extras = disturb(crowd, run)
    if any(b'event="go"' in each.path.read_bytes() for each in everything(drawn)):
        crowd.extras.insert(crowd.rng.randint(0, len(crowd.extras)), partial(run.signal, "go"))
    crowd.play(run)
    assert_sound(run)
    History(run, drawn, crowd.batched).check()
    guarded = Counter(call.operation for call in crowd.calls if not call.node.idempotent)
    assert set(guarded.values()) <= {1}
    return run, crowd.calls


class History:
    """Checks a run's log against the graph as it was drawn. A rider's claim is logged only with its end."""

    def __init__(self, run, drawn, batched=()):
        self.events, self.batched = run.trace(), batched
        self.graphs = {name: each for each in everything(drawn) for name in each.names}
        self.records = run.read(lambda view: dict(view.operations()))
        self.started = {event["operation"] for event in self.events if event.get("to") == "READY"}
        self.ended, self.routed, self.halts, self.active = {}, {}, {}, Counter()

    def check(self):
        successes, undone = [], []
        for event in self.events:
            operation, new = event.get("operation", ""), event.get("to")
            if event.get("event") == "halted":
                self.halts[operation] = event["kind"]
            elif new == "RUNNING":
                self.halts.pop(operation, None)
                self._check_not_halted(operation)
            elif (event.get("from"), new) == ("PENDING", "READY"):
                self._check_start(operation)
            elif new in ENDS:
                self._note_end(operation, event)
                successes += [operation] * (new == "SUCCEEDED")
            elif new == "COMPENSATED" and "/" not in operation:
                undone.append(successes.index(operation))
        assert undone == sorted(undone, reverse=True)
        if not any(event.get("event") == "halted" and "operation" not in event for event in self.events):
            self._check_nothing_was_missed(self.graphs["n0"])

    def _note_end(self, operation, event):
        self.ended[operation], self.routed[operation] = event["to"], event.get("routed")
        if operation.endswith("b") and operation in self.started:
            self.active[operation.rpartition("[")[0]] -= 1

    def _check_not_halted(self, operation):
        scope = "" if operation in self.batched else operation
        while scope and not scope.rpartition("/")[0].endswith(":undo"):
            inner, scope = scope, scope.rpartition("/")[0]
            scope = scope.rpartition("[")[0] if scope.endswith("]") else scope
            scope = scope.rpartition("#")[0] if "#" in scope.rpartition("/")[2] else scope
            kind = self.halts.get(scope)
            assert kind is None or (kind == "item" and inner.endswith("h")), (operation, kind)

    def _check_start(self, operation):
        prefix, slash, name = operation.rpartition("/")
        graph, prefix = self.graphs[name], prefix + slash
        if name in graph.members:
            loop = operation.rpartition("[")[0]
            self.active[loop] += 1
            assert self.active[loop] <= graph.concurrency[name[:-1]], operation
        elif name in graph.top:
            assert self._may_start(graph, prefix, name), operation
        elif name.endswith("h"):
            assert self.ended[prefix + name[:-1] + "b"] == "FAILED"
        else:
            assert self.ended[prefix.removesuffix(":undo/")] == "SUCCEEDED" and self.halts

    def _satisfied(self, graph, prefix, edge):
        source, record = prefix + edge.source, self.records[prefix + edge.source]
        state = self.ended.get(source)
        if edge.source in graph.members:
            state = record.state if record.state in SUCCESSES and self.ended.get(source.rstrip("b")) else None
        wanted = {"error": ["FAILED"], "dependency": ENDS}.get(edge.kind, SUCCESSES)
        value = int(bytes(record.outputs["v"])) if record.outputs and "v" in record.outputs else None
        return state in wanted and (edge.equals is None or value != edge.equals or record.lost_race)

    def _may_start(self, graph, prefix, name):
        edges = [edge for edge in graph.edges if edge.target == name]
        met = [edge for edge in edges if self._satisfied(graph, prefix, edge)]
        if any(edge.required and edge not in met for edge in edges):
            return False
        if any(edge.kind == "error" for edge in met):
            return True
        choosers = graph.choosers.get(name, [])
        if choosers and name not in [self.routed.get(prefix + chooser) for chooser in choosers]:
            return False
        forward = [edge for edge in edges if edge.kind != "error"]
        controls = [edge for edge in forward if edge.kind == "control"]
        if len(forward) < len(edges) and not (controls or choosers):
            return False
        if name in graph.quorums:
            return len(met) >= graph.quorums[name]
        sources = {prefix + edge.source for edge in forward}
        over = all(source in self.ended for source in sources & self.started)
        return over and (not forward or any(edge in met for edge in controls or forward))

    def _check_nothing_was_missed(self, graph):
        for name in graph.top if not graph.quorums else ():
            edges = [edge for edge in graph.edges if edge.target == name]
            if name not in graph.choosers and all(self._satisfied(graph, "", edge) for edge in edges):
                decided = any(self.routed.get(edge.source) for edge in edges)
                assert name in self.started or decided, name


def results_of(run):
    def read(view):
        return {
            operation: (op.visible_state, op.attempt - op.excused_attempts, view.values(op.outputs))
            for operation, op in view.operations()
        }

    return run.read(read)


def has_timed_out(run):
    """A wait's timeout and its loop's may fall due together."""
    return any(event.get("kind") == "timeout" for event in run.trace())


def has_raced(run, drawn):
    """A halt races with whatever else is under way, but for one in a loop that runs in sequence."""
    concurrency = {name: most for each in everything(drawn) for name, most in each.concurrency.items()}
    halts = [event for event in run.trace() if event.get("event") == "halted"]
    return any(concurrency.get(event.get("node")) != 1 for event in halts) or has_timed_out(run)


@pytest.mark.parametrize("seed", SEEDS, indirect=True)
def test_slots_that_interleave_agree_with_the_simulation(seed, link, tmp_path):
    drawn = draw(seed, tmp_path, hasty=False, races=False)
    script = partial(answer, seed, random.Random(seed).choice([0.0, 0.05, 0.2]))
    run, _ = play(seed, link, drawn, script)

    def scripted(ctx, **inputs):
        return script(ctx.operation, ctx.attempt, inputs)

    documents = [each.path.read_text() for each in everything(drawn)]
    working = {
        name: scripted
        for each in everything(drawn)
        for name in each.names
        if any(f'id="{name}" type="{kind}"' in text for kind in STEPS for text in documents)
    }
    inputs = {"v": 1} if 'type="source"' in documents[0] else {}
    simulation = Simulation(drawn.path, working, inputs)
    simulation.finish()
    assert_sound(simulation.run)
    History(simulation.run, drawn).check()
    if not has_raced(simulation.run, drawn) and not has_timed_out(run):
        assert results_of(run) == results_of(simulation.run)
        assert run.status().outcome == "succeeded"


@pytest.mark.parametrize("seed", SEEDS, indirect=True)
def test_a_run_ends_soundly_through_races_timeouts_pauses_cancels_and_lost_slots(seed, link, tmp_path):
    def disturb(crowd, run):
        rng = crowd.rng
        resume = partial(
            crowd.client.engine.apply_rule, run.id, lambda tx: actions.resume(tx, "tester", None)
        )
        cancel = [partial(run.cancel, compensate=rng.random() < 0.5)] * (rng.random() < 0.3)
        return [crowd.lose_a_slot, run.pause, crowd.lose_a_slot, *cancel, resume][rng.randrange(3) :]

    drawn = draw(seed, tmp_path, hasty=True, races=True)
    play(seed, link, drawn, partial(answer, seed, random.Random(seed).choice([0.0, 0.1, 0.3])), disturb)
