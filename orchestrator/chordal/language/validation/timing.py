"""Decides what each node must wait for so that its expressions never race with the nodes they read."""

import functools
from collections import defaultdict

from chordal.language.document.model import TagIndex
from chordal.language.findings import Findings
from chordal.language.validation.expressions import Read
from chordal.language.validation.flow import Flow
from chordal.language.validation.graphs import Pair, components, cycle_through, reachable, topological_order

Waits = dict[str, TagIndex]
"""Each node that is waited for, and the element that asks for it."""


class Timing:
    """`awaits` and `watches` are by node, and `link_awaits` by the place of the edge."""

    def __init__(self, flow: Flow, reads: list[Read], report: Findings) -> None:
        self.awaits: dict[str, Waits] = defaultdict(dict)
        self.watches: dict[str, Waits] = defaultdict(dict)
        self.link_awaits: dict[TagIndex, Waits] = defaultdict(dict)
        self._flow = flow
        self._report = report
        self._extra: dict[Pair, TagIndex] = {}
        self._loops_around = functools.cache(lambda node: reachable(flow.owners, [node]) - {node})
        doubtful = [read for read in reads if not self._add_if_obvious(read)]
        self._later = flow.dag.connected(pair for read in doubtful for pair in self._questions(read))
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
        if read.moment != "start" or read.reader in flow.idle or not self._is_plain(read):
            return False
        if flow.dag.position[read.node] >= flow.dag.position[read.reader]:
            return False
        self.awaits[read.reader][read.node] = self._extra[read.node, read.reader] = read.at
        return True

    def _is_plain(self, read: Read) -> bool:
        owners = self._flow.owners
        return read.edge is None and read.reader not in owners and read.node not in owners

    def _needs_no_wait(self, read: Read) -> bool:
        if read.moment == "between iterations":
            return read.reader in self._loops_around(read.node)
        return read.moment == "unwinding"

    def _providers(self, node: str) -> tuple[str, ...]:
        return self._flow.anchors(node) or (node,)

    def _questions(self, read: Read) -> list[Pair]:
        if self._needs_no_wait(read):
            return []
        pairs = [(read.reader, read.node)]
        if not self._is_plain(read):
            waiters = self._flow.anchors(read.reader) + (
                self._flow.anchors(read.edge.target) if read.edge else ()
            )
            pairs += [(waiter, provider) for waiter in waiters for provider in self._providers(read.node)]
        return pairs

    def _add(self, read: Read) -> None:
        reader, node, moment = read.reader, read.node, read.moment
        if self._needs_no_wait(read):
            return
        if node == reader:
            possible = moment == "end"
        elif self._is_plain(read):
            possible = reader in self._flow.idle or (reader, node) not in self._later
            if possible and reader not in self._flow.idle:
                self._wait(self._waits_of(reader, read), reader, node, read.at)
        elif read.edge and read.edge.type != "error":
            possible = self._add_to_link(read)
        else:
            possible = self._add_to_operations(read, reader)
        if not possible:
            relation = (
                "its own output" if node == reader else f"'{node}', which cannot have completed by then"
            )
            self._report.error("HX-3104", read.at, f"{read.subject} reads {relation}", node)

    def _waits_of(self, waiter: str, read: Read) -> Waits:
        watching = read.moment == "while waiting" and waiter == read.reader
        return (self.watches if watching else self.awaits)[waiter]

    def _add_to_operations(self, read: Read, runner: str) -> bool:
        """Makes every top-level operation in which `runner` runs wait. False if none can ever see a value."""
        flow = self._flow
        waiters = flow.anchors(runner)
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
        for provider in providers if target not in flow.idle and target not in flow.entries else ():
            if provider != source and (target, provider) not in self._later:
                self._wait(self.link_awaits[read.edge.at], target, provider, read.at)
        if (source, read.node) not in self._later:
            return True
        return len(providers) > 1 and any((target, provider) not in self._later for provider in providers)

    def _wait(self, waits: Waits, waiter: str, provider: str, at: TagIndex) -> None:
        waits[provider] = at
        self._extra[provider, waiter] = at

    def _check_mutual_waits(self) -> None:
        position = self._flow.dag.position
        if all(position[provider] < position[waiter] for provider, waiter in self._extra):
            return
        successors = {node: list(targets) for node, targets in self._flow.dag.successors.items()}
        for provider, waiter in self._extra:
            successors[provider].append(waiter)
        if len(topological_order(successors)) == len(successors):
            return
        component = components(successors)
        closing = {
            component[pair[0]]: pair for pair in self._extra if component[pair[0]] == component[pair[1]]
        }
        for provider, waiter in closing.values():
            cycle = cycle_through(successors, component, provider, waiter)
            message = f"'{waiter}' needs a value from '{provider}', but they wait for each other: {cycle}"
            self._report.error("HX-3104", self._extra[provider, waiter], message, provider)
