"""Decides what each node waits for, so that written order is kept around effects.

An *ordered* node waits for everything that was written before it, and everything after it waits for it. Any
other node waits only for its data and for the last ordered one.

Control edges never cross into a `when` block, since a join needs only one of them and would then start a node
whose branch was not taken. A block's first nodes wait for its *gate*, by an edge with the block's condition,
and the gate waits for what is outside. What follows the block waits for the gate as well as for the block's
last nodes, and so it runs whichever way the condition went.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from chordal.authoring.operators import Expr

_MOST_SHARED_WAITS = 8


@dataclass
class Branching:
    """A gate, the nodes that its condition reads, and its one or two blocks."""

    gate: str
    reads: tuple[str, ...]
    condition: Expr
    blocks: list["Block"] = field(default_factory=list)


class Block:
    """A workflow's body, or that of a `when` or an `otherwise`.

    `link` adds a control edge, and `add_join` a node that does nothing.
    """

    def __init__(
        self,
        link: Callable[[str, str, Expr | None], None],
        add_join: Callable[[], str],
        gate: tuple[str, Expr] | None = None,
    ) -> None:
        self._link, self._add_join, self._gate = link, add_join, gate
        self.is_open = True
        self.has_ordered = False
        self.members: set[str] = set()
        self.branching: Branching | None = None
        """The one that has just been written, to which an `otherwise` may still be added."""
        self._last_ordered: list[str] = []
        self._since: dict[str, None] = {}
        """The nodes that have been added since, and that no other follows yet."""
        self._following: set[str] = set()
        """The nodes that are known not to end before `_last_ordered`."""
        self._before_parallel: list[str] | None = None
        self._parallel_has_ordered = False

    @property
    def is_parallel(self) -> bool:
        return self._before_parallel is not None

    def add(self, node: str, reads: Iterable[str], *, is_ordered: bool, fed_by: Iterable[str] = ()) -> None:
        """Puts a node in its place. `fed_by` are the nodes from which it has data edges."""
        self.start(node, reads, is_ordered=is_ordered, fed_by=fed_by)
        self.end([node], is_ordered=is_ordered)

    def start(self, node: str, reads: Iterable[str], *, is_ordered: bool, fed_by: Iterable[str] = ()) -> None:
        """Has the first node of a part wait for what it must."""
        self.settle()
        waits = dict.fromkeys([each for each in reads if each in self.members])
        follows_already = not self._following.isdisjoint(waits)
        if is_ordered and self._before_parallel is not None:
            self._before_parallel = earlier = self._narrowed(self._before_parallel)
        elif is_ordered:
            earlier = self.last_nodes()
        elif follows_already:
            earlier = []
        else:
            self._last_ordered = earlier = self._narrowed(self._last_ordered)
        for each in waits:
            self._since.pop(each, None)
        waits.update(dict.fromkeys(earlier))
        if not waits and self._gate:
            self._link(self._gate[0], node, self._gate[1])
        for each in waits:
            if each not in fed_by:
                self._link(each, node, None)

    def end(self, nodes: list[str], *, is_ordered: bool) -> None:
        """Notes the last nodes of a part. Only the first of them belongs to this block."""
        self.members.add(nodes[0])
        self.has_ordered = self.has_ordered or is_ordered
        if is_ordered and self._before_parallel is None:
            self._last_ordered, self._since = nodes, {}
            self._following = set(nodes) if len(nodes) == 1 else set()
        else:
            self._parallel_has_ordered = self._parallel_has_ordered or is_ordered
            self._since.update(dict.fromkeys(nodes))
            self._following.add(nodes[0])

    def last_nodes(self) -> list[str]:
        """When these have settled, so has everything that was written so far."""
        self.settle()
        return list(self._since) or self._last_ordered

    def branch(self, branching: Branching, condition: Expr) -> "Block":
        """Opens a block of the branching."""
        branching.blocks.append(Block(self._link, self._add_join, (branching.gate, condition)))
        return branching.blocks[-1]

    def settle(self) -> None:
        """Puts the last branching in its place. It is ordered as a whole if anything in it is."""
        branching, self.branching = self.branching, None
        if branching is not None:
            ends = [node for block in branching.blocks for node in block.last_nodes()]
            is_ordered = any(block.has_ordered for block in branching.blocks)
            self.start(branching.gate, branching.reads, is_ordered=is_ordered)
            self.end([branching.gate, *ends], is_ordered=is_ordered)

    @contextmanager
    def parallel(self) -> Iterator[None]:
        """The nodes that are added meanwhile keep no order among themselves."""
        if self._before_parallel is not None:
            yield
            return
        self._before_parallel, self._parallel_has_ordered = self.last_nodes(), False
        yield
        ends, self._before_parallel = self.last_nodes(), None
        if self._parallel_has_ordered:
            self._last_ordered, self._since, self._following = ends, {}, set()

    def _narrowed(self, nodes: list[str]) -> list[str]:
        """One node in place of many, so that many waiting for many do not need an edge for each pair."""
        if len(nodes) <= _MOST_SHARED_WAITS:
            return nodes
        join = self._add_join()
        for node in nodes:
            self._link(node, join, None)
        return [join]
