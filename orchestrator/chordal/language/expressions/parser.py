"""Turns `${ }` text into the trees that `evaluation` describes. Names are left to the caller."""

import re
from typing import Protocol

from chordal.language.expressions.evaluation import Tree
from chordal.language.expressions.operations import FUNCTIONS

# Every repeat is possessive, so no pattern here can backtrack.
NAME = r"[A-Za-z_][A-Za-z0-9_.\-]*+"
STRING = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
_TOKEN = re.compile(rf"\.?{NAME}|[0-9]++(?:\.[0-9]++)?|{STRING}|[=!<>]=|&&|\|\||\?\?|\S", re.DOTALL)
_INTERPOLATION = re.compile(rf"""\$\$\{{|\$\{{((?:[^'"}}]++|{STRING})*+)(\}}?)""", re.DOTALL)
_LONE_WITHOUT_STRINGS = re.compile(r"""\$\{([^'"}]*+)\}""")
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)

COALESCE, OR, AND, COMPARISON, SUM, PRODUCT = range(1, 7)
_LEVELS = {
    "??": COALESCE,
    **dict.fromkeys(("or", "||"), OR),
    **dict.fromkeys(("and", "&&"), AND),
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">=", "in"), COMPARISON),
    **dict.fromkeys(("+", "-"), SUM),
    **dict.fromkeys(("*", "/", "%"), PRODUCT),
}
_SHORT_CIRCUITS = {COALESCE: "??", OR: "or", AND: "and"}
_PREFIXES = {"not": "not", "!": "not", "-": "neg"}
_CONSTANTS = {"true": True, "false": False, "null": None}
_RESERVED = {*_CONSTANTS, "and", "or", "not", "in"}
_LOOKUPS = ("artifact", "resource")
_NAME_STARTS = frozenset("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_")
_MAX_DIGITS = 300
_END = "}"

FUNCTION_NAMES = (*FUNCTIONS, *_LOOKUPS)


class Malformed(Exception):
    """The text is not an expression."""


class TooDeep(Malformed):
    """The expression is nested past the limit."""


class Names(Protocol):
    """What the parser asks of its caller, which knows the document."""

    def reference(self, name: str) -> Tree: ...

    def declaration(self, kind: str, argument: Tree) -> Tree: ...

    def unknown_function(self, name: str) -> None: ...

    def needs_brackets(self, operator: str) -> None: ...

    def as_written(self, tree: Tree) -> Tree:
        """The tree to use where text is wanted: config keeps its spelling there."""


def split(text: str) -> list[str]:
    """Literal text and the insides of `${ }` by turns, starting and ending with literal text."""
    pieces: list[str] = []
    literal: list[str] = []
    position = 0
    for match in _INTERPOLATION.finditer(text):
        literal.append(text[position : match.start()])
        position = match.end()
        if match[1] is None:
            literal.append("${")
        elif match[2]:
            pieces += ("".join(literal), match[1])
            literal = []
        else:
            raise Malformed("'${' is never closed" if position == len(text) else "a string is never closed")
    pieces.append("".join(literal) + text[position:])
    return pieces


def is_lone(pieces: list[str]) -> bool:
    return len(pieces) == 3 and not pieces[0] and not pieces[2]


def without_spacing(text: str) -> list[str | list[str]]:
    """Equal for two texts that differ only in the spaces between their tokens."""
    return [_TOKEN.findall(piece) if index % 2 else piece for index, piece in enumerate(split(text))]


def parse_value(text: str, names: Names, max_depth: int) -> Tree | str:
    """The tree of an attribute. One with no `${ }` stays a string, for the caller to give it a type."""
    if "${" not in text:
        return text
    if plain := _LONE_WITHOUT_STRINGS.fullmatch(text):
        return _Parser(plain[1], names, max_depth).whole()
    pieces = split(text)
    if len(pieces) == 1:
        return pieces[0]
    if is_lone(pieces):
        return _Parser(pieces[1], names, max_depth).whole()
    tree: Tree = ["text"]
    for index, piece in enumerate(pieces):
        if index % 2:
            tree.append(names.as_written(_Parser(piece, names, max_depth).whole()))
        elif piece:
            tree.append(["const", piece])
    return tree


def parse_condition(text: str, names: Names, max_depth: int) -> Tree:
    if plain := _LONE_WITHOUT_STRINGS.fullmatch(text):
        return _Parser(plain[1], names, max_depth).whole()
    pieces = split(text.strip())
    if not is_lone(pieces):
        raise Malformed("a condition must be a single ${ } with no text around it")
    return _Parser(pieces[1], names, max_depth).whole()


class _Parser:
    """Precedence climbing. A run of operators of one level becomes one flat node."""

    __slots__ = ("compared", "depth_left", "names", "tokens")

    def __init__(self, text: str, names: Names, max_depth: int) -> None:
        self.tokens: list[str] = [_END, *_TOKEN.findall(text)[::-1]]
        self.names = names
        self.depth_left = max_depth
        self.compared: Tree | None = None

    def whole(self) -> Tree:
        try:
            tree = self._binary(0)
        except RecursionError:
            raise TooDeep from None
        if len(self.tokens) > 1:
            raise Malformed(f"expected an operator, but found {self.tokens[-1]!r:.40}")
        return tree

    def _binary(self, above: int) -> Tree:
        tokens = self.tokens
        negated = tokens[-1] in ("not", "!")
        tree = self._operand()
        self.compared = None
        while (level := _LEVELS.get(tokens[-1], 0)) > above:
            if level in _SHORT_CIRCUITS:
                tree = self._short_circuit(tree, level)
                continue
            tree = ["chain", tree]
            while _LEVELS.get(tokens[-1]) == level:
                tree += (tokens.pop(), self._binary(level))
            if level == COMPARISON:
                if len(tree) > 4:
                    raise Malformed("comparisons cannot be chained; join them with 'and'")
                if negated:
                    self.names.needs_brackets("not")
                self.compared = tree
        return tree

    def _short_circuit(self, first: Tree, level: int) -> Tree:
        tree = [_SHORT_CIRCUITS[level], first]
        bare_comparison = self.compared is not None
        while _LEVELS.get(self.tokens[-1]) == level:
            self.tokens.pop()
            tree.append(self._binary(level))
            bare_comparison |= self.compared is not None
        if level == COALESCE and bare_comparison:
            self.names.needs_brackets("??")
        self.compared = tree if bare_comparison else None
        return tree

    def _operand(self) -> Tree:
        tokens = self.tokens
        token = tokens.pop()
        first = token[0]
        if token in _CONSTANTS:
            return ["const", _CONSTANTS[token]]
        if first in _NAME_STARTS and token not in _RESERVED:
            if tokens[-1] != "(":
                return self.names.reference(token)
        elif "0" <= first <= "9":
            if len(token) > _MAX_DIGITS:
                raise Malformed(f"a number has more than {_MAX_DIGITS} digits")
            return ["const", float(token) if "." in token else int(token)]
        elif first in "'\"":
            return ["const", _ESCAPE.sub(r"\1", token[1:-1]) if "\\" in token else token[1:-1]]
        elif token not in _PREFIXES and token not in ("(", "["):
            raise Malformed(f"expected a value, but found {token!r:.40}")
        self.depth_left -= 1
        if self.depth_left < 0:
            raise TooDeep
        tree = self._nested(token)
        self.depth_left += 1
        return tree

    def _nested(self, token: str) -> Tree:
        if token in _PREFIXES:
            return [_PREFIXES[token], self._operand()]
        if token == "[":
            return ["list", *self._items("]")]
        if token == "(":
            tree = self._binary(0)
            self._expect(")")
        else:
            self.tokens.pop()
            tree = self._call(token, self._items(")"))
        return self._keys(tree) if self.tokens[-1][0] == "." else tree

    def _keys(self, tree: Tree) -> Tree:
        path = self.tokens.pop()[1:]
        if tree[0] == "const" and isinstance(tree[1], dict) and path in tree[1]:
            return ["const", tree[1][path]]
        if "" in (keys := path.split(".")):
            raise Malformed("expected a name after '.'")
        return ["key", tree, *keys]

    def _items(self, closer: str) -> list[Tree]:
        items = []
        if self.tokens[-1] != closer:
            items.append(self._binary(0))
            while self.tokens[-1] == ",":
                self.tokens.pop()
                items.append(self._binary(0))
        self._expect(closer)
        return items

    def _expect(self, closer: str) -> None:
        if (token := self.tokens.pop()) != closer:
            raise Malformed(f"expected {closer!r}, but found {token!r:.40}")

    def _call(self, name: str, arguments: list[Tree]) -> Tree:
        if name not in FUNCTION_NAMES:
            self.names.unknown_function(name)
            return ["const", None]
        wanted = 1 if name in _LOOKUPS else FUNCTIONS[name][0]
        if len(arguments) != wanted:
            raise Malformed(f"{name}() takes {wanted} argument{'s' * (wanted > 1)}, not {len(arguments)}")
        return self.names.declaration(name, arguments[0]) if name in _LOOKUPS else ["call", name, *arguments]
