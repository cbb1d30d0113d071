"""Random pipelines whose steps pass their data through files, and return the same values whatever it is.

Each stage reads one file and leaves another, so a run's result depends on every step that ran.
"""

from itertools import count

from chordal import Workflow
from chordal.authoring.builder import Expr

KNOBS = "abc"
FOLDER = Expr("start.folder")


class Pipeline:
    """Its inputs are `folder`, `knobs`, `items`, and the names of the files `source` and `target`."""

    def __init__(self, rng, book, depth=0, serial=None, failable=None):
        self.rng, self.book, self.depth = rng, book, depth
        self.serial, self.failable = serial or count(), [] if failable is None else failable
        self.flow = Workflow(self.name("flow"))
        start = self.flow.source("start", outputs=["folder", "knobs", "items", "source", "target"])
        node, file = self.stages(start, "start.source", 2 if depth else 4)
        last = self.step(node, [file], "start.target")
        inputs = {"folder": FOLDER, "name": Expr("start.target")}
        result = self.flow.task("result", "files.read", inputs=inputs, outputs=["value"], after=last)
        self.flow.sink("end", inputs={"value": result["value"]})

    def name(self, kind):
        return f"{kind}{next(self.serial)}"

    def file(self):
        return f"start.target + '.{self.name('file')}'"

    def knob(self):
        return f"start.knobs.{self.rng.choice(KNOBS)}"

    def task(self, impl, reads, target, inputs, **options):
        name = self.name("step")
        self.failable.append(name)
        given = {"book": self.book.path, "folder": FOLDER, "name": name, "target": Expr(target)}
        given["reads"] = Expr(reads if isinstance(reads, str) else f"[{', '.join(reads)}]")
        return self.flow.task(name, impl, inputs=given | inputs, outputs=["value"], **options)

    def step(self, after, reads, target, **inputs):
        if self.rng.random() < 0.3:
            inputs["knob"] = Expr(self.knob())
        return self.task("files.derive", reads, target, inputs, after=after or [])

    def stages(self, node, file, most):
        kinds = [self.plain, self.linked, self.cached, self.outside, self.skipped, self.paying]
        kinds += [self.branches, self.side_by_side, self.each, self.rounds]
        kinds += [self.child, self.each_child] * (self.depth < 1)
        for _ in range(self.rng.randint(1, most) + (most > 2)):
            target = self.file()
            node, file = self.rng.choice(kinds)(node, file, target), target
        return node, file

    def plain(self, node, file, target):
        return self.step(self.flow.barrier(self.name("barrier"), after=node), [file], target)

    def linked(self, node, file, target):
        """Follows a step only by reading its output, along an edge or in an expression."""
        first = self.step(node, [file], between := self.file())
        if self.rng.random() < 0.5:
            return self.step(None, [between], target, signal=first["value"])
        return self.step("start", [between], target, signal=Expr(f"{first}.value"))

    def cached(self, node, file, target):
        name = self.name("step")
        paths = {"source": file, "target": target}
        inputs = {port: Expr(f"start.folder + '/' + {path}") for port, path in paths.items()}
        inputs |= {"book": f"at {self.book.path}", "name": name, "knob": Expr(self.knob())}
        return self.flow.task(name, "files.derive.named", inputs=inputs, after=node, cache=True)

    def outside(self, node, file, target):
        return self.step(node, [file], target, outside=str(self.book.folder / "outside"))

    def skipped(self, node, file, target):
        idle = self.book.echo(self.flow, self.name("skipped"), after=node, when="start.knobs.a < 0")
        return self.step(idle, [file], target)

    def paying(self, node, file, target):
        name = self.name("pay")
        payee = Expr(f"start.folder + start.target + '{name}'")
        inputs = {"book": self.book.path, "to": payee}
        return self.step(self.flow.task(name, "pay", inputs=inputs, after=node), [file], target)

    def branches(self, node, file, target):
        """Either branch writes the same file."""
        between = self.file()
        one, other = (self.step(None, [file], between) for _ in range(2))
        self.flow.decision(self.name("choice"), {f"{self.knob()} == 0": one}, other, after=node)
        return self.step([one, other], [between], target)

    def side_by_side(self, node, file, target):
        nodes, files = zip(*(self.stages(node, file, 1) for _ in range(2)), strict=True)
        return self.step(list(nodes), files, target)

    def loop(self, node, body, **options):
        options |= {"on_item_failure": self.rng.choice(["fail", "continue"]), "after": node}
        options["max_concurrency"] = self.rng.choice([1, 3])
        return self.flow.for_each(self.name("each"), Expr("start.items"), body, max_iterations=9, **options)

    def each(self, node, file, target):
        body = self.task("files.item", [file], self.file(), {"item": Expr("item")})
        self.failable += (f"{body}-{item}" for item in "xy")
        loop = self.loop(node, body, outputs=["value"])
        merge = self.step(loop, f"{loop}.value", between := self.file())
        return self.step(merge, [between], target)

    def rounds(self, node, file, target):
        series = self.file()
        inputs = {"index": Expr("index"), "knob": Expr(f"index == 0 and {self.knob()} == 0")}
        body = self.task("files.round", [file], series, inputs)
        if self.rng.random() < 0.5:
            loop = self.flow.repeat(self.name("times"), 3, body, after=node)
        else:
            loop = self.flow.repeat_until(
                self.name("until"), f"{body}.value == 2", body, max_iterations=3, after=node
            )
        return self.step(loop, [f"{series} + '-2'"], target)

    def child(self, node, file, target):
        inner = Pipeline(self.rng, self.book, self.depth + 1, self.serial, self.failable).flow
        inner.save(path := self.book.folder / f"{inner.id}.hxml")
        inputs = {name: Expr(f"start.{name}") for name in ("folder", "knobs", "items")}
        inputs |= {"source": Expr(file), "target": Expr(target)}
        return self.flow.subworkflow(self.name("child"), str(path), inputs=inputs, after=node or [])

    def each_child(self, node, file, target):
        series = self.file()
        loop = self.loop(node, self.child(None, file, f"{series} + item"))
        return self.step(loop, [f"{series} + '{item}'" for item in "xy"], target)
