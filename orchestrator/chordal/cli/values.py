"""Values for ports, as people give them: `K=V` on the command line, and JSON files."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from chordal.cli.options import PATH, combined
from chordal.rules.ports import BAD_VALUE, input_ports, read_texts
from chordal_shared import values
from chordal_shared.errors import ChordalError, Refused
from chordal_shared.model.plan import Plan

input_options = combined(
    click.option(
        "--input", "pairs", metavar="K=V", multiple=True,
        help="An input, read by its port's type. May be repeated.",
    ),
    click.option(
        "--inputs", "inputs_file", metavar="F.json", type=PATH,
        help="A JSON object of inputs; - is standard input.",
    ),
)  # fmt: skip
output_option = click.option(
    "--output", "pairs", metavar="K=V", multiple=True,
    help="An output, read by its port's type. May be repeated.",
)  # fmt: skip


def read_inputs(plan: Plan, pairs: Sequence[str], file: str | None) -> dict[str, Any]:
    """Returns what `--inputs` gave, with each `--input` laid over it."""
    typed = read_texts(input_ports(plan.graphs[0]), split_pairs(pairs, "input"), "input")
    return {**(read_json_object(file) if file is not None else {}), **typed}


def split_pairs(pairs: Sequence[str], noun: str) -> dict[str, str]:
    """Splits `NAME=VALUE` pairs. `noun` is `input` or `output`."""
    texts: dict[str, str] = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            message = f"--{noun} takes NAME=VALUE, and {values.describe(pair)} has no '='"
            raise Refused(message, code=BAD_VALUE)
        if name in texts:
            raise Refused(f"{noun} {name!r} is given twice", code=BAD_VALUE)
        texts[name] = text
    return texts


def read_budget(given: Sequence[str]) -> dict[str, str] | None:
    """Reads each `AMOUNT` or `UNIT=AMOUNT`. None if there is none."""
    return split_pairs([text if "=" in text else f"cost={text}" for text in given], "budget") or None


def read_file(path: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise ChordalError(f"cannot read {path}: {error.strerror}") from None


def read_json_object(path: str) -> dict[str, Any]:
    try:
        found = values.read_json(read_file(path))
    except values.BadValue as error:
        raise Refused(f"{path} {error.problem}", code=BAD_VALUE) from None
    if not isinstance(found, dict):
        raise Refused(f"{path} must hold a JSON object, not {values.describe(found)}", code=BAD_VALUE)
    return found
