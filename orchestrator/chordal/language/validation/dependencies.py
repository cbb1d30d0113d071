"""Decides what each node must wait for so that its expressions never race with the nodes they read."""

import functools
from collections import defaultdict

from chordal.language.document.elements import TagIndex
from chordal.language.findings import Findings
from chordal.language.validation.control_flow import ControlFlow
from chordal.language.validation.expressions import Read
from chordal.language.validation.graphs import Pair, components, cycle_through, topological_order

Waits = dict[str, TagIndex]
"""Each node that is waited for, and the element that asks for it."""


class ReadDependencies:
    """The waits that expressions add to those of the edges.

    A node starts after what it `awaits`, a wait node checks its condition again after each node that it
    `watches`, and an edge's condition is evaluated after its `link_awaits`, which are by the edge's tag.
    """

    def __init__(self, flow: ControlFlow, reads: list[Read], report: Findings) -> None:
        self.awaits: dict[str, Waits] = defaultdict(dict)
        self.watches: dict[str, Waits] = defaultdict(dict)
        self.link_awaits: dict[TagIndex, Waits] = defaultdict(dict)
        self._flow = flow
        self._report = report
        self._extra: dict[Pair, TagIndex] = {}
        self._loops_around = functools.cache(flow.loops_around)
        doubtful = [read for read in reads if not self._add_if_obvious(read)]
        self._later = flow.graph.connected(pair for read in doubtful for pair in self._questions(read))
        for read in doubtful:
            self._add(read)
        for loop, edges in flow.invariants.items():
            for edge in edges:
                self._extra[edge.source, loop] = edge.at
                if edge.type == "dependency":
                    self.awaits[loop][edge.source] = edge.at
        if not flow.had_cycle:
            self._check_mutual_waits()

    def _add_if_obvious(self, read: Read) -> bool:
        """Most reads are of an ordinary node that comes earlier, which can make no cycle on its own."""
        flow = self._flow
        if read.moment != "start" or read.reader in flow.not_top_level or not self._is_plain(read):
            return False
        if flow.graph.position[read.node] >= flow.graph.position[read.reader]:
            return False
        self.awaits[read.reader][read.node] = self._extra[read.node, read.reader] = read.at
        return True

    def _is_plain(self, read: Read) -> bool:
        owners = self._flow.owners
        return read.edge is None and read.reader not in owners and read.node not in owners

    def _needs_no_wait(self, read: Read) -> bool:
        if read.moment == "between iterations":
            return read.reader in self._loops_around(read.node)
        return read.moment == "compensation"

    def _providers(self, node: str) -> tuple[str, ...]:
        return self._flow.top_level_nodes(node) or (node,)

    def _questions(self, read: Read) -> list[Pair]:
        if self._needs_no_wait(read):
            return []
        pairs = [(read.reader, read.node)]
        if not self._is_plain(read):
            runners = [read.reader, read.edge.target] if read.edge else [read.reader]
            waiters = [waiter for runner in runners for waiter in self._flow.top_level_nodes(runner)]
            pairs += [(waiter, provider) for waiter in waiters for provider in self._providers(read.node)]
        return pairs

    def _add(self, read: Read) -> None:
        reader, node, moment = read.reader, read.node, read.moment
        if self._needs_no_wait(read):
            return
        if node == reader:
            possible = moment == "end"
        elif self._is_plain(read):
            possible = reader in self._flow.not_top_level or (reader, node) not in self._later
            if possible and reader not in self._flow.not_top_level:
                self._wait(self._waits_of(reader, read), reader, node, read.at)
        elif read.edge and read.edge.type != "error":
            possible = self._add_to_link(read)
        else:
            possible = self._add_to_operations(read, reader)
        if not possible:
            what = "its own output" if node == reader else f"'{node}', which cannot have completed by then"
            self._report.error("HX-3104", read.at, f"{read.subject} reads {what}", node)

    def _waits_of(self, waiter: str, read: Read) -> Waits:
        watching = read.moment == "while waiting" and waiter == read.reader
        return (self.watches if watching else self.awaits)[waiter]

    def _add_to_operations(self, read: Read, runner: str) -> bool:
        """Makes every top-level operation in which `runner` runs wait. False if none can ever see a value."""
        flow = self._flow
        waiters = flow.top_level_nodes(runner)
        possible = not waiters or runner in flow.compensators
        shared = flow.outermost.get(read.node, ())
        for waiter in waiters:
            if waiter != runner and waiter in shared:
                possible |= (read.reader, read.node) not in self._later
                continue
            for provider in self._providers(read.node):
                if (waiter, provider) not in self._later:
                    self._wait(self._waits_of(waiter, read), waiter, provider, read.at)
                    possible = True
        return possible

    def _add_to_link(self, read: Read) -> bool:
        assert read.edge
        flow, source, target = self._flow, read.reader, read.edge.target
        if target in flow.outermost:
            self._add_to_operations(read, target)
        providers = self._providers(read.node)
        has_links = target not in flow.not_top_level and target not in flow.entries
        for provider in providers if has_links else ():
            if provider != source and (target, provider) not in self._later:
                self._wait(self.link_awaits[read.edge.at], target, provider, read.at)
        if (source, read.node) not in self._later:
            return True
        return len(providers) > 1 and any((target, provider) not in self._later for provider in providers)

    def _wait(self, waits: Waits, waiter: str, provider: str, at: TagIndex) -> None:
        waits[provider] = at
        self._extra[provider, waiter] = at

    def _check_mutual_waits(self) -> None:
        position = self._flow.graph.position
        if all(position[provider] < position[waiter] for provider, waiter in self._extra):
            return
        successors = {node: list(targets) for node, targets in self._flow.graph.successors.items()}
        for provider, waiter in self._extra:
            successors[provider].append(waiter)
        if len(topological_order(successors)) == len(successors):
            return
        component = components(successors)
        closing = {component[a]: (a, b) for a, b in self._extra if component[a] == component[b]}
        for provider, waiter in closing.values():
            cycle = cycle_through(successors, component, provider, waiter)
            message = f"'{waiter}' needs a value from '{provider}', but they wait for each other: {cycle}"
            self._report.error("HX-3104", self._extra[provider, waiter], message, provider)
