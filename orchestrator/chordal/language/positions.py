"""Finds the line and column of an element.

lxml knows no column, and gives the line where a start tag ends, so expat is asked.
"""

import codecs
import contextlib
from collections.abc import Collection
from xml.parsers import expat


class _AllFound(Exception):
    pass


def locate(source: bytes, tags: Collection[int]) -> dict[int, tuple[int, int]]:
    """The line and column, both from 1, of the `<` that opens each element."""
    found: dict[int, tuple[int, int]] = {}
    parser = expat.ParserCreate("utf-8")
    count = -1

    def start(tag: str, attributes: object) -> None:
        nonlocal count
        count += 1
        if count in tags:
            found[count] = (parser.CurrentLineNumber, parser.CurrentColumnNumber + 1)
            if len(found) == len(tags):
                raise _AllFound

    parser.ordered_attributes = True
    parser.StartElementHandler = start
    if tags:
        with contextlib.suppress(_AllFound, expat.ExpatError):
            parser.Parse(source.removeprefix(codecs.BOM_UTF8), True)
    return found


def locate_byte(source: bytes, offset: int) -> tuple[int, int]:
    lines = (source[:offset] + b".").splitlines()
    return len(lines), len(lines[-1].decode("utf-8-sig", "replace"))
