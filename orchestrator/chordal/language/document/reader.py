"""Reads a document's bytes into its elements in one streaming pass, checking the structure on the way."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import msgspec
from lxml import etree

from chordal.language.document.datatypes import WHITESPACE, BadAttribute
from chordal.language.document.elements import CHORDAL_NAMESPACE, HARNESS_NAMESPACE, DocumentElement, TagIndex
from chordal.language.document.limits import DocumentLimits
from chordal.language.document.schema import EXTENSION, HARNESS, NODE, OUR_EXTENSION, Child, ElementSchema
from chordal.language.findings import Findings, quote

_DECLARED_ENCODING = re.compile(rb"""(?:\xef\xbb\xbf)?<\?xml[^>]{0,200}?encoding\s*+=\s*+["']([^"']{0,60})""")
_PROLOGUE = re.compile(rb"(?:[^<]++|<\?.*?\?>|<!--.*?-->)*+", re.DOTALL)
_XSI = "{http://www.w3.org/2001/XMLSchema-instance}"
_SCHEMA_HINTS = (_XSI + "schemaLocation", _XSI + "noNamespaceSchemaLocation")
_MAX_FAULTS = 100_000
_ROOT = f"{{{HARNESS_NAMESPACE}}}harness"
_CODES_WHEN_MISSING = {"specVersion": "HX-1002", "node": "HX-1102", "case": "HX-2206"}


def read_document(source: bytes, report: Findings, limits: DocumentLimits) -> DocumentElement:
    """Reads the document. Raises `AnalysisStopped`, with the reason in the report, if it cannot."""
    if len(source) > (most := limits.max_document_bytes):
        message = f"the document is larger than {most:,} bytes; CHORDAL_MAX_DOCUMENT_BYTES raises the limit"
        report.stop("CH-2001", (1, 1), message)
    _check_encoding(source, report)
    reader = _Reader(source, report, limits)
    parser = etree.XMLParser(target=reader, encoding="utf-8", no_network=True, huge_tree=True)  # type: ignore[arg-type]
    try:
        etree.fromstring(source, parser)
    except etree.XMLSyntaxError as error:
        if not parser.error_log.filter_from_errors():
            report.stop("HX-1001", (1, 1), f"this is not well-formed XML: {error.msg}")
    # A parser with a target carries on past some errors, such as an undeclared prefix.
    for entry in parser.error_log.filter_from_errors():
        position = (max(entry.line, 1), max(entry.column, 1))
        report.stop("HX-1001", position, f"this is not well-formed XML: {entry.message.splitlines()[0]}")
    # The parser is part of a reference cycle, which must not keep the document alive.
    document, reader.document = reader.document, None
    assert document is not None
    return document


def _check_encoding(source: bytes, report: Findings) -> None:
    if b"\0" in source[:4]:
        report.stop("HX-1005", (1, 1), "the document is UTF-16 or UTF-32; save it as UTF-8")
    try:
        source.decode()
    except UnicodeDecodeError as error:
        message = f"byte 0x{source[error.start]:02x} is not UTF-8; save the document as UTF-8"
        report.stop("HX-1005", _locate_byte(source, error.start), message)
    if (declared := _DECLARED_ENCODING.match(source)) and declared[1].lower() not in (b"utf-8", b"utf8"):
        name = declared[1].decode(errors="replace")
        report.error("HX-1005", (1, 1), f"the declared encoding is {quote(name)}; it must be UTF-8", name)


def _locate_byte(source: bytes, offset: int) -> tuple[int, int]:
    lines = (source[:offset] + b".").splitlines()
    return len(lines), len(lines[-1].decode("utf-8-sig", "replace"))


def _split_tag(tag: str) -> tuple[str, str]:
    namespace, _, name = tag.rpartition("}")
    return namespace[1:], name


class _OpenElement(msgspec.Struct, gc=False):
    """An element whose end tag is still to come. `last` is the rank of its latest child."""

    tag: str
    schema: ElementSchema
    child: Child | None
    at: TagIndex
    fields: dict[str, Any] = {}
    seen: dict[str, None] = {}
    last: int = 0
    text: list[str] = []


class _Reader:
    """An lxml parser target. Elements that are refused, or belong to others, are only counted."""

    def __init__(self, source: bytes, report: Findings, limits: DocumentLimits) -> None:
        self.source = source
        self.report = report
        self.limits = limits
        self.document: DocumentElement | None = None
        self.stack: list[_OpenElement] = []
        self.elements = self.nodes = self.skipping = self.faults = 0

    def doctype(self, *identifiers: object) -> NoReturn:
        prologue = _PROLOGUE.match(self.source)
        position = _locate_byte(self.source, prologue.end() if prologue else 0)
        self.report.stop("HX-1001", position, "a DOCTYPE is not allowed; remove it and write entities out")

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        at = TagIndex(self.elements)
        self.elements += 1
        stack = self.stack
        if self.skipping:
            return self._skip(at)
        if not stack:
            return self._start_root(tag, attributes, at)
        parent = stack[-1]
        child = parent.schema.children.get(tag)
        if child is None:
            self._refuse_element(tag, parent, at)
            return self._skip(at)
        schema, _, rank, repeats = child
        if not repeats and tag in parent.seen:
            self._fault("HX-1001", at, f"<{_split_tag(tag)[1]}> may appear only once here", tag)
            return self._skip(at)
        if rank < parent.last:
            self._refuse_order(tag, parent, rank, at)
        else:
            parent.last = rank
        parent.seen[tag] = None
        if schema is NODE:
            self.nodes += 1
            if self.nodes > (most := self.limits.max_nodes):
                message = f"there are more than {most:,} nodes; CHORDAL_MAX_NODES raises the limit"
                self.report.stop("CH-2002", at, message)
        elif schema is EXTENSION and attributes.get("namespace", "").strip() == CHORDAL_NAMESPACE:
            schema = OUR_EXTENSION
        element = _OpenElement(tag, schema, child, at)
        stack.append(element)
        if schema.required_attributes or attributes:
            self._read_attributes(element, attributes)

    def data(self, text: str) -> None:
        element = self.stack[-1]
        if element.schema.text is not None:
            element.text.append(text)
        elif (stray := text.strip(WHITESPACE)) and not self.skipping and not element.text:
            self._fault("HX-1001", element.at, f"{self._name()} cannot hold the text {quote(stray)}", stray)
            element.text.append(stray)  # So that it is reported once.

    def end(self, tag: str) -> None:
        if self.skipping:
            self.skipping -= 1
            return
        element = self.stack[-1]
        schema = element.schema
        for required in schema.required_children:
            if required not in element.seen:
                self._missing(element, _split_tag(required)[1], "<{}>")
        value = schema.build(element.at, **element.fields) if schema.build else self._text_value(element)
        self.stack.pop()
        if element.child is None:
            self.document = value
            return
        _, field, _, repeats = element.child
        if field is not None and repeats:
            self.stack[-1].fields.setdefault(field, []).append(value)
        elif field is not None:
            self.stack[-1].fields[field] = value

    def close(self) -> None:
        pass

    def _start_root(self, tag: str, attributes: Mapping[str, str], at: TagIndex) -> None:
        namespace, name = _split_tag(tag)
        if tag != _ROOT:
            other_major = namespace != HARNESS_NAMESPACE and namespace.startswith(HARNESS_NAMESPACE[:-3])
            found = f"<{name}> in " + (f"the namespace {quote(namespace)}" if namespace else "no namespace")
            message = f'the root must be <harness xmlns="{HARNESS_NAMESPACE}">, but is {found}'
            self.report.stop("HX-1002" if other_major else "HX-1001", at, message)
        self.stack.append(_OpenElement(tag, HARNESS, None, at))
        self._read_attributes(self.stack[0], attributes)

    def _skip(self, at: TagIndex) -> None:
        self.skipping += 1
        if self.skipping + len(self.stack) > self.limits.max_depth:
            self.report.stop_too_deep(at, "elements are", self.limits.max_depth)

    def _read_attributes(self, element: _OpenElement, attributes: Mapping[str, str]) -> None:
        known, fields = element.schema.attributes, element.fields
        for name, text in attributes.items():
            try:
                field, read = known[name]
                if field is not None:
                    fields[field] = text if read is str else read(text)
            except KeyError:
                self._refuse_attribute(element, name, attributes)
            except BadAttribute as bad:
                message = f"{name}={quote(text)} on {self._name()} {bad.wanted}"
                self._fault(bad.code, element.at, message, text, bad.choices, attributes)
                if field is not None and bad.stand_in is not None:
                    fields[field] = bad.stand_in
        for name in element.schema.required_attributes:
            if name not in attributes:
                self._missing(element, name, "the attribute '{}'")

    def _text_value(self, element: _OpenElement) -> Any:
        if element.schema.text is None:
            return None
        text = "".join(element.text)
        try:
            return element.schema.text(text)
        except BadAttribute as bad:
            self._fault(bad.code, element.at, f"{quote(text)} in {self._name()} {bad.wanted}", text)

    def _missing(self, element: _OpenElement, name: str, form: str) -> None:
        code = _CODES_WHEN_MISSING.get(name, "HX-1001")
        self._fault(code, element.at, f"{self._name()} needs {form.format(name)}")

    def _refuse_attribute(self, element: _OpenElement, name: str, attributes: Mapping[str, str]) -> None:
        if name in _SCHEMA_HINTS:
            return
        namespace, local = _split_tag(name)
        if namespace in ("", HARNESS_NAMESPACE):
            message = f"{self._name()} has no attribute {quote(name)}"
            self._fault("HX-1003", element.at, message, name, [*element.schema.attributes], attributes)
        else:
            message = f"{quote(local)} from {quote(namespace)} is not allowed on {self._name()}"
            self._fault("HX-1001", element.at, message, local, (), attributes)

    def _refuse_element(self, tag: str, parent: _OpenElement, at: TagIndex) -> None:
        namespace, name = _split_tag(tag)
        known = [_split_tag(other)[1] for other in parent.schema.children]
        in_ours = any(element.schema is OUR_EXTENSION for element in self.stack)
        if parent.schema is EXTENSION:
            if namespace in ("", HARNESS_NAMESPACE):
                self._fault("HX-1001", at, f"<{name}> in an <extension> needs a namespace of its own", name)
            elif namespace == CHORDAL_NAMESPACE:
                message = f'<{name}> belongs in <extension namespace="{CHORDAL_NAMESPACE}">'
                self._fault("CH-2010", at, message, name)
        elif in_ours and namespace != CHORDAL_NAMESPACE:
            self._fault("CH-2010", at, f"<{name}> must be in the namespace {CHORDAL_NAMESPACE}", name)
        elif in_ours or namespace == HARNESS_NAMESPACE:
            self._fault("HX-1003", at, f"{self._name()} cannot hold <{name}>", name, known)
        else:
            origin = f"the namespace {quote(namespace)}" if namespace else "no namespace"
            self._fault("HX-1006", at, f"<{name}> is in {origin}, so it must be inside <extension>", name)

    def _refuse_order(self, tag: str, parent: _OpenElement, rank: int, at: TagIndex) -> None:
        later = next(seen for seen in parent.seen if parent.schema.children[seen].rank > rank)
        name = _split_tag(tag)[1]
        self._fault("HX-1001", at, f"<{name}> must come before <{_split_tag(later)[1]}>", name)

    def _name(self) -> str:
        return f"<{_split_tag(self.stack[-1].tag)[1]}>"

    def _fault(
        self,
        code: str,
        at: TagIndex,
        message: str,
        value: str | None = None,
        choices: Sequence[str] = (),
        attributes: Mapping[str, str] | None = None,
    ) -> None:
        """Reports an error under the nearest id, which may be among `attributes` that are not yet read."""
        if any(element.schema is OUR_EXTENSION for element in self.stack):
            code = "CH-2010"
        for element in reversed(self.stack):
            unread = attributes.get("id") if attributes and element is self.stack[-1] else None
            if name := element.fields.get("id", unread):
                message = f"{_split_tag(element.tag)[1]} {quote(name)}: {message}"
                break
        self.faults += 1
        if self.faults > _MAX_FAULTS:
            self.report.stop(code, at, message)
        self.report.error(code, at, message, value, choices)
