"""Order, cycles and reachability, without recursion and without a search for every question."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence

Successors = Mapping[str, Sequence[str]]
"""Every node is a key."""
Pair = tuple[str, str]

_SHORT_SEARCH = 24
_SOURCES_PER_SWEEP = 16_384


def topological_order(successors: Successors) -> list[str]:
    """Each node before its successors, without the nodes that are on a cycle or behind one."""
    waiting = dict.fromkeys(successors, 0)
    for targets in successors.values():
        for target in targets:
            waiting[target] += 1
    order = [node for node, count in waiting.items() if not count]
    for node in order:
        for target in successors[node]:
            waiting[target] -= 1
            if not waiting[target]:
                order.append(target)
    return order


def reachable(successors: Successors, starts: Iterable[str]) -> set[str]:
    seen = set(starts)
    pending = list(seen)
    while pending:
        for target in successors.get(pending.pop(), ()):
            if target not in seen:
                seen.add(target)
                pending.append(target)
    return seen


def components(successors: Successors) -> dict[str, str]:
    """Names each node's strongly connected component by one of its nodes (Kosaraju's algorithm)."""
    predecessors = defaultdict(list)
    finished = []
    seen = set()
    stack = [("", iter(successors))]
    while stack:
        node, targets = stack[-1]
        for target in targets:
            if len(stack) > 1:
                predecessors[target].append(node)
            if target not in seen:
                seen.add(target)
                stack.append((target, iter(successors[target])))
                break
        else:
            finished.append(stack.pop()[0])
    component: dict[str, str] = {}
    for leader in reversed(finished[:-1]):
        pending = [leader]
        while pending:
            if (node := pending.pop()) not in component:
                component[node] = leader
                pending += predecessors[node]
    return component


def cycle_through(successors: Successors, component: Mapping[str, str], source: str, target: str) -> str:
    """Writes out a shortest cycle that takes the step from `source` to `target`."""
    came_from = {target: source}
    pending = deque([target])
    while source not in came_from:
        node = pending.popleft()
        for successor in successors[node]:
            if successor not in came_from and component[successor] == component[source]:
                came_from[successor] = node
                pending.append(successor)
    path = [source]
    while path[-1] != target:
        path.append(came_from[path[-1]])
    path = [source, *reversed(path)]
    return " -> ".join(path if len(path) <= 12 else [*path[:6], f"({len(path) - 10:,} more)", *path[-4:]])


class AcyclicGraph:
    """A graph in topological order, which can say for many pairs at once whether a path joins them."""

    def __init__(self, successors: Successors, order: list[str]) -> None:
        self.successors = successors
        self.order = order
        self.position = {node: index for index, node in enumerate(order)}

    def connected(self, pairs: Iterable[Pair]) -> set[Pair]:
        """The pairs whose first node is the second, or leads to it."""
        position = self.position
        found = set()
        distant = defaultdict(list)
        for source, target in pairs:
            if position[source] <= position[target]:
                answer = self._search_nearby(source, target)
                if answer is None:
                    distant[source].append(target)
                elif answer:
                    found.add((source, target))
        sources = sorted(distant, key=position.__getitem__)
        for start in range(0, len(sources), _SOURCES_PER_SWEEP):
            found.update(self._sweep(sources[start : start + _SOURCES_PER_SWEEP], distant))
        return found

    def _search_nearby(self, source: str, target: str) -> bool | None:
        position, limit = self.position, self.position[target]
        budget = _SHORT_SEARCH
        pending = [source]
        for node in pending:
            if node == target:
                return True
            if position[node] < limit:
                budget -= len(self.successors[node])
                if budget < 0:
                    return None
                pending += self.successors[node]
        return False

    def _sweep(self, sources: list[str], questions: Mapping[str, list[str]]) -> Iterable[Pair]:
        """Carries one bit for each source down the graph, which answers thousands of questions at once."""
        asked = defaultdict(list)
        for bit, source in enumerate(sources):
            for target in questions[source]:
                asked[target].append(bit)
        bits = {source: bit for bit, source in enumerate(sources)}
        masks: dict[str, int] = {}
        last = max(map(self.position.__getitem__, asked))
        for node in self.order[self.position[sources[0]] : last + 1]:
            mask = masks.pop(node, 0)
            if node in bits:
                mask |= 1 << bits[node]
            if mask:
                yield from ((sources[bit], node) for bit in asked.get(node, ()) if mask >> bit & 1)
                for target in self.successors[node]:
                    masks[target] = masks[target] | mask if target in masks else mask
