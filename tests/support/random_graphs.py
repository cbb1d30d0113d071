"""Random workflows of every node and edge type, and steps whose results follow from their inputs."""

import random
import zlib
from dataclasses import dataclass, field

from chordal.testing.simulation import Fail, Ok, Timeout
from support.documents import document, edge, findings, guard, node, tag

STEP_TYPES = ["task"] * 6 + ["transform", "inference", "human"]
LONG = "P300D"


@dataclass
class Edge:
    source: str
    target: str
    kind: str
    equals: int | None = None
    """The condition is that the source's output is not this."""
    required: bool = False


@dataclass
class Drawn:
    """What was drawn, apart from the planner's reading of it."""

    top: list = field(default_factory=list)
    edges: list = field(default_factory=list)
    quorums: dict = field(default_factory=dict)
    choosers: dict = field(default_factory=dict)
    members: set = field(default_factory=set)
    concurrency: dict = field(default_factory=dict)
    children: dict = field(default_factory=dict)
    names: set = field(default_factory=set)
    path: object = None


class Drawer:
    """`hasty` makes timeouts short enough to race with the steps."""

    def __init__(self, rng, folder, prefix, depth, *, hasty, races):
        self.rng, self.folder, self.prefix, self.depth = rng, folder, prefix, depth
        self.hasty, self.races = hasty, races
        self.drawn, self.parts, self.with_output = Drawn(), [], []

    def chance(self, probability):
        return self.rng.random() < probability

    def draw(self):
        names = [f"{self.prefix}n{i}" for i in range(self.rng.randint(2, 5 if self.depth else 11))]
        for position, name in enumerate(names):
            self._top_node(name, names[:position], names[position + 1 :])
        self.drawn.top = names
        self.rng.shuffle(self.parts)
        self.drawn.path = self.folder / f"{self.prefix}w.hxml"
        self.drawn.path.write_bytes(document(*self.parts))
        return self.drawn

    def _top_node(self, name, earlier, later):
        rng, inputs = self.rng, []
        kinds = [*STEP_TYPES, "barrier", "parallel", "wait", "loop", "loop", "subworkflow"]
        kind = rng.choice(kinds + ["decision"] * 2 * (len(later) > 1) + ["sink"] * (not later))
        kind = "source" if not earlier and not self.depth and self.chance(0.3) else kind
        sources = earlier + [member for member in self.with_output if member in self.drawn.members]
        for source in rng.sample(sources, min(len(sources), rng.choice([0, 1, 1, 1, 2, 2, 3, 4]))):
            self._edge(source, name, inputs, takes_data=kind in (*STEP_TYPES, "sink"))
        forward = sum(each.target == name and each.kind != "error" for each in self.drawn.edges)
        join = {}
        if forward > 1 and self.races and self.chance(0.5):
            quorum = self.drawn.quorums[name] = rng.randint(1, forward)
            join = {"joinPolicy": "any"} if quorum == 1 else {"joinPolicy": "quorum", "quorum": quorum}
        self._node(name, kind, inputs, later=later, **join)

    def _edge(self, source, target, inputs, takes_data):
        kinds = ["control"] * 4 + ["dependency"] + ["error"] * 2 * (source not in self.drawn.members)
        kind = self.rng.choice(kinds + ["data"] * 3 * (takes_data and source in self.with_output))
        drawn, more = Edge(source, target, kind), {}
        if source in self.with_output and self.chance(0.25):
            drawn.equals = self.rng.randrange(3)
            more["condition"] = f"${{{source}.v != {drawn.equals}}}"
        if kind == "data":
            port, drawn.required = f"x{len(inputs)}", self.chance(0.5)
            inputs.append(tag("input", name=port, required=str(drawn.required).lower()))
            more |= {"fromPort": "v", "toPort": port}
        self.drawn.edges.append(drawn)
        self.parts.append(edge(source, target, kind, **more))

    def _test(self):
        readable = self.with_output
        return f"{self.rng.choice(readable)}.v != {self.rng.randrange(3)}" if readable else "true"

    def _node(self, name, kind, inputs=(), later=(), level=0, undoes=False, **attributes):
        kind = (
            "task" if (kind == "subworkflow" and self.depth > 1) or (kind == "loop" and level > 1) else kind
        )
        gives = kind in (*STEP_TYPES, "source")
        inputs = list(inputs)
        if kind in STEP_TYPES and self.with_output and self.chance(0.3):
            read = f"${{{self.rng.choice(self.with_output)}.v ?? 7}}"
            inputs.append(tag("input", name="read", value=read))
        children = [tag("inputs", *inputs)] if inputs else []
        children += [tag("outputs", tag("output", name="v"))] * gives
        children += [guard(self._test())] if self.chance(0.12) else []
        children += self._policies(kind, attributes)
        if kind in STEP_TYPES and (kind != "human" or self.chance(0.5)):
            attributes["impl"] = kind
        children += self._special(name, kind, later, level)
        self.drawn.names.add(name)
        self.parts.append(node(name, *children, type=kind, **attributes))
        if gives and not undoes:
            self.with_output.append(name)
        if kind in ("task", "loop", "subworkflow") and not undoes and self.chance(0.35):
            undo_kind = self.rng.choice(["task"] * 5 + ["human", "loop", "subworkflow"])
            self._apart(f"{name}u", undo_kind, level=level + 1, undoes=True)
            self.parts.append(edge(name, f"{name}u", "compensation"))

    def _apart(self, name, kind, **options):
        """A node that nothing else reads."""
        known = list(self.with_output)
        self._node(name, kind, **options)
        self.with_output = known

    def _policies(self, kind, attributes):
        rng, policies = self.rng, []
        if kind == "task" and self.chance(0.3):
            attributes["idempotent"] = "false"
        elif kind in (*STEP_TYPES, "loop", "subworkflow") and self.chance(0.35):
            policies.append(
                tag("retry", maxAttempts=rng.randint(2, 3), backoff=rng.choice(["none", "fixed"]))
            )
        if kind in (*STEP_TYPES, "loop", "subworkflow", "wait") and self.chance(0.25):
            duration = f"PT{rng.randint(1, 9)}S" if self.hasty and "idempotent" not in attributes else LONG
            policies.append(
                tag("timeout", duration=duration, onTimeout=rng.choice(["fail", "skip", "retry"]))
            )
        return policies

    def _special(self, name, kind, later, level):
        if kind == "decision":
            chosen, otherwise = self.rng.sample(later, 2)
            for target in (chosen, otherwise):
                self.drawn.choosers.setdefault(target, []).append(name)
            return [
                tag(
                    "cases",
                    tag("case", when=f"${{{self._test()}}}", to=chosen),
                    tag("otherwise", to=otherwise),
                )
            ]
        if kind == "wait":
            until = {"until": f"${{{self._test()} or {self._test()}}}"}
            return [tag("wait", **self.rng.choice([{"duration": "PT3S"}, {"event": "go"}, until]))]
        if kind == "subworkflow":
            options = {"hasty": self.hasty, "races": self.races}
            child = Drawer(self.rng, self.folder, f"{name}c", self.depth + 1, **options).draw()
            self.drawn.children[name] = child
            return [tag("subworkflow", href=child.path.name)]
        return [self._loop(name, level)] if kind == "loop" else []

    def _loop(self, name, level):
        rng, body, handler = self.rng, f"{name}b", f"{name}h"
        body_kind = rng.choice(["task"] * 5 + ["human", "wait", "loop", "subworkflow", "barrier"])
        self.drawn.members.add(body)
        inputs = [tag("input", name="i", value="${item}")] * (body_kind == "task")
        outside = [each for each in self.with_output if each not in self.drawn.members]
        if inputs and outside and self.chance(0.4):
            inputs.append(tag("input", name="fixed", required="false"))
            self.parts.append(edge(rng.choice(outside), body, "data", fromPort="v", toPort="fixed"))
        self._node(body, body_kind, inputs, level=level + 1)
        if self.chance(0.3):
            self._apart(handler, rng.choice(["task", "task", "human"]), level=level + 1)
            self.parts.append(edge(body, handler, "error"))
        kinds = [{"kind": "times", "count": rng.randint(1, 4)}]
        kinds += [{"kind": "forEach", "over": f"${{{list(range(rng.randint(0, 5)))}}}"}]
        if body in self.with_output:
            kinds += [{"kind": rng.choice(["while", "until"]), "while_": f"${{{body}.v != 1}}"}]
        self.drawn.concurrency[name] = most = rng.choice([1, 1, 2, 5])
        policy = rng.choice(["fail", "continue", "continue", "break"])
        options = {"maxIterations": 5, "maxConcurrency": most, "onItemFailure": policy}
        return tag("loop", tag("body", ref=body), **rng.choice(kinds), **options)


def draw(seed, folder, **options):
    """The first valid workflow that the seed gives."""
    rng = random.Random(seed)
    while True:
        drawn = Drawer(rng, folder, "", 0, **options).draw()
        paths = [each.path for each in everything(drawn)]
        if not any(found.severity == "error" for path in paths for found in findings(path.read_bytes())):
            return drawn


def everything(drawn):
    return [drawn, *(each for child in drawn.children.values() for each in everything(child))]


def answer(seed, failing, operation, attempt, inputs):
    luck = random.Random(zlib.crc32(repr((seed, operation, attempt, sorted(inputs.items()))).encode()))
    if luck.random() < failing:
        return Timeout() if luck.random() < 0.25 else Fail("transient")
    return Ok({"v": luck.randrange(3)})
