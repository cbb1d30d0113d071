"""Random workflows of payments, calls, nested loops and subworkflows, with compensators and limits.

Every node gives its `receipts`, and a compensator refunds those of the node that it undoes.
"""

import itertools
import random
from typing import NamedTuple

from chaos.rich_steps import CALLING, CALLS, PAYING, REFUNDING
from chordal import Expr, Limit, Workflow

ITEMS = ("a", "b", "c")
RECEIPTS = {"receipts": None}
LIMITS = (Limit("desk", concurrency=3), Limit("line", rate=50), Limit("till", concurrency=1))


class Place(NamedTuple):
    """Where a node stands."""

    depth: int
    """How much deeper nodes may nest."""
    account: tuple = ()
    """Its accounts so far: the choices for each part."""
    parts: tuple = ()
    """Expressions for the parts of the account within this document."""
    is_covered: bool = False
    may_compensate: bool = True
    """Not inside a loop that has a compensator, since both compensators would be run."""


class RichWorkflow:
    """Writes its documents to `folder`. The run's inputs are `account`, a first part, and `items`."""

    def __init__(self, seed, folder, depth=3):
        self._dice, self._folder, self._serial = random.Random(seed), folder, itertools.count()
        self._accounts = []
        folder.mkdir(parents=True)
        self.path = self._document("main", Place(depth), {"account": None, "items": "array<string>"})

    def accounts(self, items):
        """Each account that a run with these items pays, and whether a compensator covers it."""
        return {
            "/".join(account): is_covered
            for parts, is_covered in self._accounts
            for account in itertools.product(*(items if part is ITEMS else part for part in parts))
        }

    def _document(self, name, place, inputs):
        flow, dice = Workflow(name), self._dice
        start, nodes = flow.source("start", outputs=inputs), []
        for _ in range(dice.randint(2, 3) if name == "main" else dice.randint(1, 2)):
            after = dice.choice([start, *nodes, *nodes[-1:]])
            nodes.append(self._node(flow, place._replace(parts=("start.account",)), after=after))
        if dice.random() < 0.6:
            after = dice.choice([start, *nodes, *nodes[-1:]])
            nodes.append(flow.task(self._name(), "check", outputs=RECEIPTS, after=after))
        receipts = ", ".join(f"{node.id}.receipts" for node in nodes)
        flow.sink("end", inputs={"receipts": Expr(f"[{receipts}]")}, after=nodes)
        flow.save(path := self._folder / f"{name}.hxml")
        return path

    def _name(self):
        return f"n{next(self._serial)}"

    def _node(self, flow, place, **options):
        dice, name = self._dice, self._name()
        add = dice.choice([self._step, self._loop, self._subworkflow] if place.depth else [self._step])
        is_undone = place.may_compensate and dice.random() < (0.7 if add == self._step else 0.3)
        inside = Place(
            place.depth - 1,
            (*place.account, (name,)),
            (*place.parts, f"'{name}'"),
            place.is_covered or is_undone,
            place.may_compensate and not (is_undone and add == self._loop),
        )
        node = add(flow, name, inside, outputs=RECEIPTS, **options)
        if is_undone:
            undone = {"receipts": Expr(f"{name}.receipts")}
            node.undone_by(flow.task(f"undo_{name}", dice.choice(REFUNDING), inputs=undone, outputs=RECEIPTS))
        return node

    def _step(self, flow, name, place, **options):
        dice = self._dice
        impl = dice.choice([*PAYING, *CALLING, *CALLING])
        self._accounts.append(
            ((*place.account, CALLS) if impl in CALLING else place.account, place.is_covered)
        )
        if impl in ("undeclared", "windowed", *CALLING) and dice.random() < 0.5:
            options["retry"] = 2
        if dice.random() < 0.25:
            options["limits"] = [dice.choice(LIMITS)]
        return flow.task(name, impl, inputs=_account(place), **options)

    def _loop(self, flow, name, place, **options):
        dice, item = self._dice, f"item_{name}"
        is_outermost = flow.id == "main" and len(place.parts) == 2
        items = ITEMS if is_outermost else ("x", "y")
        body = self._node(flow, place._replace(account=(*place.account, items), parts=(*place.parts, item)))
        return flow.for_each(
            name,
            Expr("start.items") if is_outermost else list(items),
            body,
            var=item,
            max_iterations=len(ITEMS),
            max_concurrency=dice.randint(1, 3),
            on_item_failure=dice.choice(["fail", "fail", "continue", "break"]),
            **options,
        )

    def _subworkflow(self, flow, name, place, **options):
        self._document(name, place, {"account": None})
        return flow.subworkflow(name, f"{name}.hxml", inputs=_account(place), **options)


def _account(place):
    return {"account": Expr(f"[{', '.join(place.parts)}]")}
