"""How a term reaches a port: by a data edge, as an expression, or as a literal."""

import keyword
import re
from typing import Any

import msgspec

from chordal.authoring.operators import Expr, Output
from chordal.authoring.parts import NOTHING, Port
from chordal.authoring.typed.terms import MARK, Term
from chordal_shared.files.value import with_paths
from chordal_shared.steps import hints
from chordal_shared.steps.interface import Codec
from chordal_shared.values import RETURN

_NULL = "null"


def input_port(term: Term, wanted: Codec, *, by_edge: bool = True, may_be_absent: bool = False) -> Port:
    """The port for a constant or an exact expression. `may_be_absent`: to leave it out is to pass None."""
    if term.constant is not NOTHING:
        return _literal(term.constant, hints.port_type(term.hint))
    if by_edge and (output := term.output) is not None:
        return Port(output, output.type)
    assert term.expression is not None
    expression = not_an_edge(term.expression)
    port_type = wanted.port_type if hints.bare(term.hint) is Any else hints.port_type(term.hint)
    if not wanted.admits_none:
        return Port(expression, port_type)
    # An expression that gives null counts as no value, so the port falls back on its default.
    return Port(expression, port_type, required=False) if may_be_absent else Port(expression, "json", _NULL)


def given_port(codec: Codec, default: Any, place: str) -> Port:
    """An output that a person, an event or the run's submitter fills. A default of None makes it optional."""
    port_type = None if hints.bare(codec.hint) is Any else codec.port_type
    if default is hints.NO_DEFAULT or default is None:
        return Port(type=port_type, required=default is not None)
    return defaulting_to(codec.dump(default, place), port_type)


def defaulting_to(data: Any, port_type: str | None) -> Port:
    if port_type is None and not isinstance(data, str):
        port_type = "json"
    return Port(type=port_type, default=_spelt(with_paths(data), port_type))


def given_term(node: str, name: str, port: Port, hint: Any) -> Term:
    """The term for such an output. An edge would carry nothing from one that was left out."""
    output = Output(node, name, port.type)
    return Term(hint, output if port.required else not_an_edge(output), reads=(node,))


def formula_parts(term: Term) -> tuple[str, dict[str, Port]]:
    """A term's formula, and the inputs that its names stand for."""
    if term.constant is not NOTHING:
        return "constant", {"constant": _literal(term.constant, "json")}
    pieces, names = term.text.split(MARK), dict[str, str]()
    taken: set[str] = set()
    for source in dict.fromkeys(pieces[1::2]):
        name = re.sub(r"[^A-Za-z0-9]+", "_", source.replace(f".{RETURN}", ""))[:40].strip("_")
        if not name.isidentifier() or keyword.iskeyword(name) or name in taken:
            name = f"_{len(names)}_{name}"
        taken.add(name)
        names[source] = name
    pieces[1::2] = [names[source] for source in pieces[1::2]]
    return "".join(pieces), {
        name: Port(Expr(f"${{{source}}}"), "json", _NULL) for source, name in names.items()
    }


def not_an_edge(expression: Expr) -> Expr:
    """The builder would make an edge of an `Output`."""
    return Expr(expression.text) if isinstance(expression, Output) else expression


def _literal(data: Any, port_type: str) -> Port:
    if data is None:
        return Port(_NULL, "json", _NULL)
    # Such text could be taken for an expression or a name, or is more than XML can hold.
    is_risky = isinstance(data, str) and (
        not data.isprintable()
        or "$" in data
        or data in ("", "item", "index")
        or (port_type != "string" and data.lstrip().startswith(("[", "{")))
    )
    is_mistyped = isinstance(data, int | float) and port_type not in ("integer", "number", "boolean")
    port_type = "json" if is_mistyped or (is_risky and port_type != "binary") else port_type
    return Port(_spelt(data, port_type), port_type)


def _spelt(data: Any, port_type: str | None) -> str:
    if isinstance(data, str) and port_type != "json":
        return data
    return msgspec.json.encode(data).decode().replace("$", "\\u0024")
