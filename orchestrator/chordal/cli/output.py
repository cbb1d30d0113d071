"""Printing. Users' text stays text: nothing in it can move the cursor, set a colour or turn a line round."""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import click
import msgspec

from chordal.cli.options import wants_json

T = TypeVar("T")
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_MOST_ROWS = 100
_COLOURS = {
    **dict.fromkeys(("succeeded", "ok"), "green"),
    **dict.fromkeys(("failed", "conflict", "problem"), "red"),
    **dict.fromkeys(("held", "paused", "unknown", "retrying", "cancelled", "compensated", "note"), "yellow"),
    "running": "cyan",
}


class Printed:
    """Whether the command has printed its JSON. If so, a later error must not add a second document."""

    json = False


def escape_controls(text: str) -> str:
    """Writes out every control character but newline and tab."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(value: object) -> str:
    return escape_controls(str(value)).replace("\n", "\\n").replace("\t", "\\t")


def echo(text: str = "", *, state: str | None = None) -> None:
    """Prints a line of the report on standard output. On a terminal, `state` chooses its colour."""
    print(_coloured(escape_controls(text), state))


def echo_err(text: str) -> None:
    """Prints a message about the command on standard error, where it does not spoil `--json`."""
    print(escape_controls(text), file=sys.stderr, flush=True)


def show(value: T, text: str | Callable[[T], None]) -> None:
    """Prints a command's result: as JSON with `--json`, and otherwise the text, or by the function given."""
    if wants_json():
        print_json(value)
    elif isinstance(text, str):
        echo(text)
    else:
        text(value)


def print_json(value: Any, *, one_a_line: bool = False) -> None:
    """Prints JSON in ASCII, which is safe on any terminal. It takes msgspec structs, dates and bytes too."""
    if context := click.get_current_context(silent=True):
        context.ensure_object(Printed).json = True
    indent = 2 if sys.stdout.isatty() and not one_a_line else None
    print(json.dumps(msgspec.to_builtins(value), indent=indent))


def print_json_array(values: Iterable[Any]) -> None:
    """Prints an array as it is read, with an element on each line."""
    opening, printed = "[", click.get_current_context().ensure_object(Printed)
    for value in values:
        printed.json = True
        sys.stdout.write(opening + json.dumps(msgspec.to_builtins(value)))
        opening = ",\n "
    print("[]" if opening == "[" else "]")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Prints rows in columns. No cell is cut short, so ids can be copied. None is shown as a dash."""
    lines = [[heading.upper() for heading in headings]] if headings else []
    lines += [["-" if cell is None else one_line(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 60) for column in zip(*lines, strict=True)]
    for line in lines:
        columns = zip(line, widths, strict=True)
        cells = (_coloured(cell, cell) + " " * (width - len(cell)) for cell, width in columns)
        print(indent + "  ".join(cells).rstrip())


def show_table(items: Sequence[T], headings: Sequence[str], row_of: Callable[[T], Any], if_none: str) -> None:
    show(items, (lambda _: print_table(headings, map(row_of, items))) if items else if_none)


def print_details(rows: Iterable[Sequence[object]]) -> None:
    print_table([], rows, indent="  ")


def print_notes(notes: Sequence[str]) -> None:
    for note in notes:
        echo(f"note: {one_line(note)}", state="note")


def print_section(title: str, rows: Sequence[Sequence[object]]) -> None:
    """Prints the first rows under a title, or nothing if there are none."""
    if rows:
        echo(f"\n{title}:")
        print_details(rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        echo(f"  and {len(rows) - _MOST_ROWS:,} more; --json has them all")


def short_json(value: Any, most: int = 200) -> str:
    """A value as JSON on one line, cut short if it is long. A file is shown by its place or its name."""
    text = msgspec.json.encode(value).decode()
    if '"$file"' in text:
        from chordal_shared.files.reference import replace_refs

        shown = replace_refs(msgspec.json.decode(text), lambda ref: f"<{ref.kind} {ref.place or ref.name}>")
        text = msgspec.json.encode(shown).decode()
    return text if len(text) <= most else f"{text[:most]}... ({len(text):,} characters; --json has it all)"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.{int(seconds < 10)}f} s"


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _coloured(text: str, state: str | None) -> str:
    colour = _COLOURS.get(state.lower()) if state else None
    wants_colour = colour and sys.stdout.isatty() and not os.getenv("NO_COLOR")
    return click.style(text, fg=colour) if wants_colour else text
