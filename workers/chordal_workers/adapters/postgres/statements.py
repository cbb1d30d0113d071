"""Splits the user's SQL into statements, and turns each `:name` into a bound parameter."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from chordal_workers.adapters.errors import bad_input

_TOKEN = re.compile(
    r"""
      (?P<line_comment> --[^\r\n]* )
    | (?P<block_comment> /\* )
    | (?P<quoted> [eE]'(?:[^'\\]|\\.|'')*+' | '[^']*' | "[^"]*" )
    | (?P<dollar_quote> \$(?:[^\W\d]\w*)?\$ )
    | (?P<numbered> \$\d+ )
    | (?P<parameter> (?<![\w:]):[^\W\d]\w* )
    | (?P<unclosed> ['"] )
    | (?P<end> ; )
    | (?P<plain> \w[\w$]* | . )
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMENT_MARK = re.compile(r"/\*|\*/")
_FIRST_WORD = re.compile(r"[A-Za-z]+")
_CONTROL_WORDS = {"ABORT", "BEGIN", "COMMIT", "END", "PREPARE", "RELEASE", "ROLLBACK", "SAVEPOINT", "START"}


class Statement(NamedTuple):
    """`$1` in `text` is `names[0]`, and so on."""

    text: str
    names: tuple[str, ...]


def parse(sql: str) -> list[Statement]:
    statements, pieces = [], []
    numbers: dict[str, int] = {}
    for kind, text in _tokens(sql):
        if kind == "parameter":
            pieces.append(f"${numbers.setdefault(text[1:], len(numbers) + 1)}")
        elif kind != "end":
            pieces.append(text)
        else:
            if whole := "".join(pieces).strip():
                statements.append(Statement(_checked(whole), tuple(numbers)))
            pieces, numbers = [], {}
    if not statements:
        raise bad_input("config 'sql' holds no statement")
    return statements


def _checked(statement: str) -> str:
    first = _FIRST_WORD.search(statement)
    word = first[0].upper() if first else ""
    if word in _CONTROL_WORDS:
        raise bad_input(
            f"{word} is not allowed in 'sql': the statements and their receipt are one transaction"
        )
    if word == "COPY":
        raise bad_input("COPY is not supported in 'sql'; use INSERT with jsonb_to_recordset")
    return statement


def _tokens(sql: str) -> Iterator[tuple[str | None, str]]:
    if "\0" in sql:
        raise bad_input("config 'sql' holds a NUL character")
    position = 0
    while match := _TOKEN.match(sql, position):
        kind, start, position = match.lastgroup, position, match.end()
        if kind == "block_comment":
            position = _end_of_comment(sql, start)
        elif kind == "dollar_quote":
            closing = sql.find(match[0], position)
            kind, position = ("unclosed", position) if closing < 0 else (kind, closing + len(match[0]))
        elif kind == "line_comment" and position == len(sql):
            # Otherwise "DELETE FROM t -- old rows⏎ WHERE …" in an attribute would lose its WHERE.
            raise bad_input(
                f"the comment {match[0]!r:.80} runs to the end of 'sql'. "
                "XML turns an attribute's line breaks into spaces, so write /* … */"
            )
        if kind == "unclosed":
            raise bad_input(f"a quote in 'sql' is never closed: {sql[start:]!r:.80}")
        if kind == "numbered":
            raise bad_input(f"'sql' has the parameter {match[0]}; name an input instead, as in :amount")
        yield kind, " " if kind in ("line_comment", "block_comment") else sql[start:position]
    yield "end", ""


def _end_of_comment(sql: str, start: int) -> int:
    depth = 0
    for mark in _COMMENT_MARK.finditer(sql, start):
        depth += 1 if mark[0] == "/*" else -1
        if depth == 0:
            return mark.end()
    raise bad_input(f"a comment in 'sql' is never closed: {sql[start:]!r:.80}")
