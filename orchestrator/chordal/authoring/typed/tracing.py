"""Follows a workflow's body as it runs with stand-ins, and keeps the graph that it makes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from chordal.authoring.builder import Workflow
from chordal.authoring.operators import Expr, Output
from chordal.authoring.parts import NOTHING, Port
from chordal.authoring.typed import ports
from chordal.authoring.typed.assignability import problem_with
from chordal.authoring.typed.ordering import Block
from chordal.authoring.typed.refusals import BAD_CONTROL, BAD_WIRING, NO_VALUE_YET
from chordal.authoring.typed.source_checks import SourceChecks
from chordal.authoring.typed.stand_ins import StandIn, constant, holds_stand_in, term_of
from chordal.authoring.typed.terms import Term
from chordal.language.expressions.formulas import FORMULA
from chordal_shared import identities
from chordal_shared.errors import Refused
from chordal_shared.files.reference import refs_in
from chordal_shared.files.value import with_paths
from chordal_shared.steps import hints
from chordal_shared.steps.interface import Codec
from chordal_shared.values import RETURN

_LARGEST_TERM = 40
"""In operators. A larger one gets a node of its own, or `x = x + x` in a loop would double its text."""


def as_id(name: str) -> str:
    """A function's name in the characters that an id may have."""
    if name.isascii() and name.isidentifier():
        return name
    return re.sub(r"[^A-Za-z0-9_.\-]", lambda other: f"_{ord(other[0]):x}", name.strip("<>"))[:200]


class Graph:
    """The nodes so far, and the values that pass between them. `block` is the one being written."""

    def __init__(self, nodes: Workflow, checks: SourceChecks) -> None:
        self.nodes, self.checks = nodes, checks
        self.block = self.top = Block(self._link, lambda: nodes.barrier(self.new_id("join")).id)
        self.blocks = {self.top}
        self.unused: list[Any] = []
        """Each `when`, `otherwise` and `parallel` that no `with` has entered yet."""
        self.files: dict[str, tuple[Any, Codec]] = {}
        self._ids: set[str] = set()
        self._counts: dict[str, int] = {}

    def new_id(self, name: str, *, exactly: bool = False) -> str:
        """`pay`, then `pay-2`."""
        if exactly and name in self._ids:
            raise Refused(f"the id {name!r} is taken", code=BAD_WIRING)
        name = as_id(name)
        id, count = name, self._counts.get(name, 1)
        while id in self._ids:
            count += 1
            id = f"{name}-{count}"
        self._ids.add(id)
        self._counts[name] = count
        return id

    def unused_name(self, name: str) -> str:
        """A name for a loop's variable, which would hide a node of the same name."""
        return self.unused_name(f"the-{name}") if name in self._ids else name

    def file_input(self, data: Any, codec: Codec) -> Term:
        """A constant that holds files becomes an input with a default, so that each run reads them afresh."""
        text = ascii((with_paths(data), [ref.name for ref in refs_in(data)], codec.port_type))
        name = f"file-{identities.digest(text.encode())[-8:]}"
        port = ports.defaulting_to(data, codec.port_type)
        if name not in self._ids:
            self.files[name] = data, codec
            self.top.members.add(self.nodes.source(self.new_id(name, exactly=True), outputs={name: port}).id)
        return replace(ports.given_term(name, name, port, codec.hint), block=self.top)

    def apply(self, operation: Callable[..., Term], *operands: Any) -> StandIn:
        self.checks.note_use(makes_node=False)
        parts = [term_of(operand, self.visible) for operand in operands]
        return self.stand_in(operation(*(self.computed(p) if p.size > _LARGEST_TERM else p for p in parts)))

    def stand_in(self, term: Term) -> StandIn:
        term.block = self.block
        return StandIn(term)

    def visible(self, term: Term) -> Term:
        """Refuses a stand-in that has no value here."""
        if term.block not in self.blocks:
            raise Refused("this stand-in is another workflow's; pass it as an argument", code=NO_VALUE_YET)
        if term.block is not None and not term.block.is_open:
            raise Refused(
                "this value was made in a `when` block, which may not run; use it inside that block, give "
                "each branch's value its own name and write either(a, b), or write choose(condition, a, b)",
                code=BAD_CONTROL,
            )
        return term

    def fitted(self, value: Any, wanted: Codec, place: str) -> Term:
        """The value as a constant or an exact expression. It is refused unless it is of the wanted type."""
        if isinstance(value, StandIn):
            term = self.visible(value._term)
        elif holds_stand_in(value) or hints.bare(wanted.hint) is Any:
            term = term_of(value, self.visible)
        else:
            return constant(value, wanted, place)
        if term.hint is not wanted.hint and (
            problem := problem_with(term.hint, wanted.hint, may_be_none=self.block is not self.top)
        ):
            raise Refused(f"{place} {problem}", code=BAD_WIRING)
        return self.computed(term) if term.formula else term

    def expression(self, term: Term) -> tuple[Expr, tuple[str, ...]]:
        """An expression with exactly the term's value, and the nodes that it reads."""
        term = term if term.exact is not None else self.computed(term)
        assert term.exact is not None
        return ports.not_an_edge(term.exact), term.reads

    def computed(self, term: Term, block: Block | None = None) -> Term:
        """The output of a node that works the term out, in this block or the current one."""
        known = term.computed
        if known is not None and known.block is not None and known.block.is_open and block is None:
            return known
        block, id = block or self.block, self.new_id("formula")
        output = self.add_formula(id, term)
        block.add(id, term.reads, is_ordered=False)
        term.computed = replace(output, block=block)
        return term.computed

    def add_formula(self, id: str, term: Term) -> Term:
        """Adds the node, with no edges, and returns its output."""
        formula, inputs = ports.formula_parts(term)
        port_type = hints.port_type(term.hint)
        self.nodes.transform(id, inputs=inputs, outputs={RETURN: port_type}, config={FORMULA: formula})
        return Term(term.hint, Output(id, RETURN, port_type), reads=(id,))

    def inputs(self, values: Mapping[str, Any]) -> tuple[dict[str, Port], list[str]]:
        """The ports that show these values to a person, and the nodes that they read."""
        made, reads = {}, list[str]()
        for name, value in values.items():
            term = term_of(value, self.visible)
            term = term if term.constant is not NOTHING or not term.formula else self.computed(term)
            made[name] = ports.input_port(term, Codec(Any), by_edge=False)
            reads += term.reads
        return made, reads

    def _link(self, source: str, target: str, condition: Expr | None) -> None:
        self.nodes.edge(source, target, when=condition)
