"""Short ways to simulate a document made of parts."""

import itertools

from chordal.testing.simulation import Simulation
from support.documents import document, edge, node, tag
from support.lifecycle import assert_sound

HOUR, DAY = 3600, 86_400


class Ran:
    """A finished simulation. `ran["a b"]` is the states of those nodes, in the same form."""

    def __init__(self, simulation):
        self.result = result = simulation.finish()
        assert_sound(simulation.run)
        self.run, self.attempts = simulation.run, simulation.attempts
        self.outcome, self.outputs, self.seconds = result.outcome, result.outputs, result.seconds
        self.codes = [error["code"] for error in result.errors]
        self.called = [attempt.operation for attempt in self.attempts]

    def __getitem__(self, nodes):
        return states(self.result, nodes)

    def inputs(self, node):
        return [each.inputs for each in self.attempts if each.operation.rpartition("/")[2] == node]

    def times(self, node):
        return [each.at for each in self.attempts if each.operation.rpartition("/")[2] == node]

    def path(self, node):
        """The states that a node went through."""
        return " ".join(move["to"] for move in self.result.trace if move["node"] == node)


def states(result, nodes):
    return " ".join(result.nodes[name] for name in nodes.split())


def begin(*parts, script=None, inputs=None, events=None, folder=None, defaults=False, **attributes):
    """With a `folder` the document is a file there, beside its subworkflows."""
    source = document(*flat(parts), **attributes)
    if folder is not None:
        (folder / "main.hxml").write_bytes(source)
        source = folder / "main.hxml"
    return Simulation(source, script, inputs, events=events, defaults=defaults)


def ran(*parts, **options):
    return Ran(begin(*parts, **options))


def flat(parts):
    return [each for part in parts for each in ([part] if isinstance(part, str) else flat(part))]


def tasks(names, *children, **attributes):
    return [node(name, *children, **attributes) for name in names.split()]


def chain(names, type="control"):
    names = names.split()
    return [edge(source, target, type) for source, target in itertools.pairwise(names)]


def undoable(name, *children, **attributes):
    """A task, and `undo_NAME` to compensate it."""
    return [
        node(name, *children, **attributes),
        node(f"undo_{name}"),
        edge(name, f"undo_{name}", "compensation"),
    ]


def reads(**expressions):
    return tag(
        "inputs", *[tag("input", name=name, value=f"${{{text}}}") for name, text in expressions.items()]
    )


def outputs(*names):
    return tag("outputs", *[tag("output", name=name) for name in names])


def retry(attempts=3, **attributes):
    return tag("retry", maxAttempts=attempts, **{"jitter": "false", **attributes})


def timeout(duration="PT10S", action="fail"):
    return tag("timeout", duration=duration, onTimeout=action)


def wait(id, *children, **attributes):
    return node(id, *children, tag("wait", **attributes), type="wait")


def repeat(id, body, *children, over=None, most=9, **attributes):
    """A `forEach` over the expression, unless a `kind` is given."""
    kind = {} if "kind" in attributes else {"kind": "forEach", "over": f"${{{over}}}"}
    loop = tag("loop", tag("body", ref=body), maxIterations=most, **kind, **attributes)
    return node(id, *children, loop, type="loop")


def subworkflow(folder, id, *parts, children=()):
    """A node that calls a document made of the parts."""
    (folder / f"{id}.hxml").write_bytes(document(*flat(parts), id=id))
    return node(id, *children, tag("subworkflow", href=f"{id}.hxml"), type="subworkflow")
