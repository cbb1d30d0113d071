"""Finds the words of a command that the program would run as code, where a value must not become code too."""

import os
import re
from typing import Literal

_INTERPRETER = re.compile(r"(ba|da|z|k|a|fi)?sh|python[0-9.]*|perl|ruby|node")
_SCRIPT_FOLLOWS = re.compile(r"-[A-Za-z]*[ceE][a-z]?|--eval|--command")
_WRAPPERS = {"env", "nice", "nohup", "sshpass", "stdbuf", "sudo", "time", "timeout"}
_WORD = re.compile(r"[\w.@:+-]*")
_PATH = re.compile(r"[\w.@:+=,%/-]*")
_PHRASE = re.compile(r"[\w.@:+ -]*")
# Each program's options whose argument is code.
_CODE_OPTIONS = {
    **dict.fromkeys(("awk", "gawk", "mawk", "nawk"), ("-e", "--source")),
    **dict.fromkeys(("mariadb", "mysql"), ("-e", "--execute")),
    **dict.fromkeys(("lua", "Rscript"), ("-e",)),
    **dict.fromkeys(("psql", "su"), ("-c", "--command")),
    "php": ("-r",),
    "sed": ("-e", "--expression"),
}


def whole_scripts(words: list[str]) -> set[int]:
    """The positions of words that a well-known interpreter would run as code, as in `sh -c CODE`."""
    found = set()
    state: Literal["outside", "options", "script"] = "outside"
    for index, word in enumerate(words):
        if state == "outside":
            state = "options" if _INTERPRETER.fullmatch(os.path.basename(word)) else state
        elif _SCRIPT_FOLLOWS.fullmatch(word):
            state = "script"
        elif not word.startswith("-") and not re.fullmatch(r"-[a-z]*[oOXW]", words[index - 1]):
            if state == "script":
                found.add(index)
            state = "outside"
    return found


def plain_values(words: list[str]) -> dict[int, re.Pattern[str]]:
    """The positions of other code, as after `ssh HOST`, each with the values that are harmless there."""
    names = [os.path.basename(word) for word in words]
    places = range(len(names) if names and names[0] in _WRAPPERS else min(len(names), 1))
    start = next((index for index in places if names[index] in ("ssh", *_CODE_OPTIONS)), None)
    if start is None:
        return {}
    program, rest = names[start], range(start + 1, len(words))
    if program == "ssh":  # It joins its arguments into one line for the remote shell.
        return dict.fromkeys(rest, _PATH)
    options = _CODE_OPTIONS[program]
    code = [index for index in rest if words[index - 1] in options or words[index].startswith(options)]
    if not code and program.endswith(("awk", "sed")) and not {"-f", "--file"} & set(words):
        operands = (i for i in rest if not words[i].startswith("-") and words[i - 1] not in ("-v", "-F"))
        code = list(operands)[:1]
    return dict.fromkeys(code, _PHRASE if program == "sed" else _WORD)
