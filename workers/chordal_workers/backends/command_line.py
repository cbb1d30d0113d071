"""Splits a command into programs, pipes and redirections. That is done before any value is put in."""

import re
import shlex
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from chordal_workers.adapters.errors import bad_input

_AS_WRITTEN = re.compile(r"""(?:[^ \t\r\n'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+""", re.DOTALL)
# A target may touch its operator only where the word cannot be an argument such as `>chr1` or `<b>`.
_REDIRECTION = re.compile(r"(<|[12]?>>?|&>)(\{[^{}]+\}(?:/\S+)?|/dev/null)?")
_JOINS = {"2>&1": (2, 1), ">&2": (1, 2), "1>&2": (1, 2)}
_UNSUPPORTED = ("||", "|&", "<<", "<<<", "<(")


class Redirection(NamedTuple):
    """Opens the path `target` as a descriptor, or with `join`, makes it a copy of the descriptor `target`."""

    descriptor: int
    mode: Literal["rb", "wb", "ab", "join"]
    target: str


@dataclass
class Stage:
    """One program of a pipeline. `remove` is a command that clears up after it, if it fails."""

    argv: list[str] = field(default_factory=list)
    redirections: list[Redirection] = field(default_factory=list)
    remove: list[str] = field(default_factory=list)


Pipelines = list[list[Stage]]
"""They run one after another, until one fails."""


def parse(command: str) -> Pipelines:
    """An operator is a word of its own with no quotes. A JSON array has none."""
    try:
        if re.match(r'\s*\[\s*"', command):
            return [[Stage(msgspec.json.decode(command, type=list[str]))]]
        words = iter(zip(_AS_WRITTEN.findall(command), shlex.split(command), strict=True))
    except (ValueError, msgspec.DecodeError) as error:
        raise bad_input(f"config 'command' {command!r:.200} is not a list of words: {error}") from None
    pipelines = [[stage := Stage()]]
    for written, word in words:
        if written == "|":
            pipelines[-1].append(stage := Stage())
        elif written == "&&":
            pipelines.append([stage := Stage()])
        elif written in _JOINS:
            stage.redirections.append(Redirection(_JOINS[written][0], "join", str(_JOINS[written][1])))
        elif match := _REDIRECTION.fullmatch(written):
            written, target = (written, word[len(match[1]) :]) if match[2] else next(words, ("|", ""))
            if written in ("|", "&&") or (not match[2] and _REDIRECTION.fullmatch(written)):
                raise bad_input(f"config 'command' {command!r:.200} has no file after {match[1]}")
            stage.redirections += _redirections(match[1], target)
        elif written in _UNSUPPORTED or written.startswith("<("):
            advice = "put it in a script, or quote it to mean the characters"
            raise bad_input(f"config 'command' cannot hold {written!r:.40}; {advice}")
        else:
            stage.argv.append(word)
    stages = stages_of(pipelines)
    if len(stages) > 1 and not all(stage.argv for stage in stages):
        raise bad_input(f"config 'command' {command!r:.200} lacks a program beside a | or an &&")
    return pipelines


def stages_of(pipelines: Pipelines) -> list[Stage]:
    return [stage for pipeline in pipelines for stage in pipeline]


def _redirections(operator: str, target: str) -> list[Redirection]:
    if operator == "<":
        return [Redirection(0, "rb", target)]
    opened = Redirection(2 if operator[0] == "2" else 1, "ab" if ">>" in operator else "wb", target)
    return [opened, Redirection(2, "join", "1")] if operator == "&>" else [opened]
