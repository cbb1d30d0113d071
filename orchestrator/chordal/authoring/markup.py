"""XML that is only ever written. Building it as text takes a fraction of the time of building lxml's tree."""

import re

from chordal.language.findings import quote
from chordal_shared.errors import Refused

_ESCAPES = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "\t": "&#9;", "\n": "&#10;", "\r": "&#13;"}
)
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
is_plain = re.compile(r"[ !#-%'-;=?-\[\]-~]*").fullmatch
"""Whether text is ASCII that needs no escaping, and has no backslash."""


class XmlElement:
    """An element. `attributes` and `text` have been escaped."""

    __slots__ = ("attributes", "children", "tag", "text")

    def __init__(self, tag: str, attributes: str = "", text: str = "") -> None:
        self.tag, self.attributes, self.text = tag, attributes, text
        self.children: list[XmlElement] = []

    def copy(self) -> "XmlElement":
        """A copy to which children can be added. It shares those that there are."""
        made = XmlElement(self.tag, self.attributes, self.text)
        made.children = self.children.copy()
        return made

    def as_document(self) -> bytes:
        lines = ["<?xml version='1.0' encoding='UTF-8'?>\n"]
        self._write("", lines)
        return "".join(lines).encode()

    def _write(self, indent: str, lines: list[str]) -> None:
        if self.children:
            lines.append(f"{indent}<{self.tag}{self.attributes}>\n")
            deeper = indent + "  "
            for child in self.children:
                child._write(deeper, lines)
            lines.append(f"{indent}</{self.tag}>\n")
        elif self.text:
            lines.append(f"{indent}<{self.tag}{self.attributes}>{self.text}</{self.tag}>\n")
        else:
            lines.append(f"{indent}<{self.tag}{self.attributes}/>\n")


def escaped(text: str, place: str) -> str:
    if _FORBIDDEN.search(text):
        raise Refused(f"{place}: {quote(text)} has a character that XML cannot hold")
    return text.translate(_ESCAPES)
