"""Random workflows of payments, calls, nested loops and subworkflows, with compensators and limits.

Every node gives its `receipts`, and a compensator refunds those of the node that it undoes.
"""

import itertools
import random
from typing import NamedTuple

from chaos.rich_steps import CALLING, CALLS, IDEMPOTENT, PAYING, REFUNDING
from chordal import Expr, Limit, Workflow

ITEMS = ("a", "b", "c")
RACERS = ("hare", "tortoise")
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
    is_retried: bool = False
    """Inside a loop or subworkflow with a retry policy, where every step must be idempotent."""


class RichWorkflow:
    """Writes its documents to `folder`. The run's inputs are `account`, a first part, and `items`."""

    def __init__(self, seed, folder, depth=3):
        self._dice, self._folder, self._serial = random.Random(seed), folder, itertools.count()
        self._accounts, self._fallbacks, self._is_input_taken = [], 0, False
        self.rerunnable = []
        """The top-level nodes that hold no handler, as `rerun` lets a handled payment be made after all."""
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
            after, fallbacks = dice.choice([start, *nodes, *nodes[-1:]]), self._fallbacks
            nodes.append(self._node(flow, place._replace(parts=("start.account",)), after=after))
            if name == "main" and fallbacks == self._fallbacks:
                self.rerunnable.append(nodes[-1].id)
        if dice.random() < 0.6:
            after = dice.choice([start, *nodes, *nodes[-1:]])
            nodes.append(flow.task(self._name(), "check", outputs=RECEIPTS, after=after))
        return self._save(flow, nodes)

    def _save(self, flow, nodes, last=None):
        receipts = ", ".join(f"{node.id}.receipts" for node in nodes)
        flow.sink("end", inputs={"receipts": Expr(f"[{receipts}]")}, after=last or nodes)
        flow.save(path := self._folder / f"{flow.id}.hxml")
        return path

    def _name(self):
        return f"n{next(self._serial)}"

    def _node(self, flow, place, **options):
        dice, name = self._dice, self._name()
        nesting = [self._loop, self._subworkflow] * 3 + [self._fallback, self._race] if place.depth else []
        add = dice.choice([self._step] * 3 + nesting)
        if dice.random() < 0.1:
            options["timeout"] = 2 if add == self._step else 6
        if is_retried := add != self._step and dice.random() < 0.15:
            options["retry"] = 2
        is_undone = place.may_compensate and dice.random() < (0.7 if add == self._step else 0.3)
        inside = Place(
            place.depth - 1,
            (*place.account, (name,)),
            (*place.parts, f"'{name}'"),
            place.is_covered or is_undone,
            place.may_compensate and not (is_undone and add == self._loop),
            place.is_retried or is_retried,
        )
        node = add(flow, name, inside, outputs=RECEIPTS, **options)
        if is_undone:
            self._add_refund(flow, node)
        return node

    def _add_refund(self, flow, node):
        impl, undone = self._dice.choice(REFUNDING), {"receipts": Expr(f"{node.id}.receipts")}
        node.undone_by(flow.task(f"undo_{node.id}", impl, inputs=undone, outputs=RECEIPTS))

    def _step(self, flow, name, place, **options):
        dice = self._dice
        impl = dice.choice([*_paying(place), *CALLING, *CALLING])
        self._accounts.append(
            ((*place.account, CALLS) if impl in CALLING else place.account, place.is_covered)
        )
        if impl in (*IDEMPOTENT, *CALLING) and dice.random() < 0.5:
            options["retry"] = 2
        if dice.random() < 0.25:
            options["limits"] = [dice.choice(LIMITS)]
        return flow.task(name, impl, inputs=_account(place), **options)

    def _loop(self, flow, name, place, **options):
        dice, item = self._dice, f"item_{name}"
        # One node may not read two loops over the same items, if either can leave one out.
        takes_input = flow.id == "main" and not self._is_input_taken
        self._is_input_taken |= takes_input
        items = ITEMS if takes_input else (f"{name}x", f"{name}y")
        body = self._node(flow, place._replace(account=(*place.account, items), parts=(*place.parts, item)))
        return flow.for_each(
            name,
            Expr("start.items") if takes_input else list(items),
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

    def _fallback(self, flow, name, place, **options):
        """A subworkflow in which a payment's error handler pays the same account in another way."""
        child, dice = Workflow(name), self._dice
        start, account = child.source("start", outputs={"account": None}), {"account": Expr("start.account")}
        first = child.task(
            "first", dice.choice(_paying(place)), inputs=account, outputs=RECEIPTS, after=start
        )
        first.on_error(
            other := child.task("other", dice.choice(_paying(place)), inputs=account, outputs=RECEIPTS)
        )
        if is_undone := place.may_compensate and dice.random() < 0.5:
            self._add_refund(child, first)
            self._add_refund(child, other)
        self._accounts.append((place.account, place.is_covered or is_undone))
        self._fallbacks += 1
        self._save(child, [first, other])
        return flow.subworkflow(name, f"{name}.hxml", inputs=_account(place), **options)

    def _race(self, flow, name, place, **options):
        """A subworkflow of two payments, which goes on when either has been made."""
        child, dice, racers = Workflow(name), self._dice, []
        start = child.source("start", outputs={"account": None})
        is_undone = place.may_compensate and dice.random() < 0.5
        for side in RACERS:
            impl = dice.choice(_paying(place))
            account = {"account": Expr(f"[start.account, '{side}']")}
            racers.append(child.task(side, impl, inputs=account, outputs=RECEIPTS, after=start))
            if is_undone:
                self._add_refund(child, racers[-1])
        self._accounts.append(((*place.account, RACERS), place.is_covered or is_undone))
        self._save(child, racers, child.barrier("won", join="any", after=racers))
        return flow.subworkflow(name, f"{name}.hxml", inputs=_account(place), **options)


def unpaid(accounts, paid):
    """Those of `accounts` that are not among `paid`. Either side of a race will do for both."""
    races = {account.rpartition("/")[0] for account in paid if account.endswith(RACERS)}
    return [
        a for a in accounts if a not in paid and not (a.endswith(RACERS) and a.rpartition("/")[0] in races)
    ]


def _paying(place):
    return IDEMPOTENT if place.is_retried else PAYING


def _account(place):
    return {"account": Expr(f"[{', '.join(place.parts)}]")}
