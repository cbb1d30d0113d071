"""Signs documents with ed25519, and checks their signatures.

A signature covers the document's Canonical XML 2.0 form, without comments and without the `<signature>`
element. Keys are PEM, as OpenSSL writes them; the signature's value is base64.
"""

import base64
import contextlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from xml.parsers import expat

from chordal.language.document.elements import HARNESS_NAMESPACE
from chordal.language.findings import quote
from chordal_shared.errors import ChordalError, Refused

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

_PATH = ("harness", "metadata", "provenance", "signature")
_TAG = re.compile(rb"""<(/?[^\s/>]++)(?:[^>"']++|"[^"]*+"|'[^']*+')*+>""")
_KEY_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@:+/\-]{0,254}")


class BadSignature(Refused):
    """The document is unsigned where a signature is required, or its signature cannot be verified."""

    code = "CH-4230"


class BadKey(ChordalError):
    """A key cannot be read, or is not an ed25519 key."""

    code = "CH-4231"


class KeyPair(NamedTuple):
    private: bytes
    public: bytes


def generate_key() -> KeyPair:
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key = Ed25519PrivateKey.generate()
    private = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())
    public = key.public_key().public_bytes(forms.Encoding.PEM, forms.PublicFormat.SubjectPublicKeyInfo)
    return KeyPair(private, public)


def read_trusted_keys(entries: Iterable[str]) -> dict[str, bytes]:
    """Public keys by id. An entry is `ID=FILE`, or a file whose name without its suffix is the id."""
    trusted = {}
    for entry in entries:
        key_id, named, path = entry.partition("=")
        file = Path(path if named else entry).expanduser()
        key_id = key_id if named else file.stem
        try:
            trusted[key_id] = file.read_bytes()
        except OSError as error:
            raise BadKey(f"cannot read the trusted key {quote(str(file))}: {error.strerror}") from None
        load_public_key(trusted[key_id], key_id)
    return trusted


def sign(source: bytes, private_key: bytes, key_id: str) -> bytes:
    """The same text with a signature added, or in place of the old one."""
    key = load_private_key(private_key)
    if not _KEY_ID.fullmatch(key_id):
        raise BadKey(f"the key id {quote(key_id)} must be letters, digits and any of _.@:+/-")
    before, prefix, after = _make_room(source)
    value = base64.b64encode(key.sign(_canonical_form(before + after)))
    element = b'<%bsignature algorithm="ed25519" keyId="%b" value="%b"/>' % (prefix, key_id.encode(), value)
    return before + element + after


def check_signature(source: bytes, trusted: Mapping[str, bytes], required: bool) -> str | None:
    """The id of the key that signed it, or None if it is unsigned and may be. Raises `BadSignature`."""
    spans = _path_to_signature(source)
    if len(spans) < len(_PATH):
        if required:
            raise BadSignature("the document is not signed, and signatures are required; see `chordal sign`")
        return None
    span = spans[-1]
    algorithm, key_id = span.attributes.get("algorithm", ""), span.attributes.get("keyId")
    if algorithm.lower() != "ed25519":
        raise BadSignature(f"the document is signed with {quote(algorithm)}; only ed25519 can be verified")
    candidates = [name for name in trusted if key_id in (name, None)]
    if not candidates:
        signer = "an unnamed key" if key_id is None else f"the key {quote(key_id)}"
        raise BadSignature(f"the document is signed with {signer}, which is not in CHORDAL_TRUSTED_KEYS")
    from cryptography.exceptions import InvalidSignature

    signed = _canonical_form(source[: span.start] + source[span.end :])
    value = "".join(span.attributes.get("value", "").split())
    for name in candidates:
        key = load_public_key(trusted[name], name)
        with contextlib.suppress(InvalidSignature, ValueError):
            key.verify(base64.b64decode(value, validate=True), signed)
            return name
    raise BadSignature(
        "the signature does not match: the document changed after signing, or another key signed it"
    )


def load_private_key(pem: bytes) -> "Ed25519PrivateKey":
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    with contextlib.suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := load_pem_private_key(pem, password=None), Ed25519PrivateKey):
            return key
    raise BadKey("the signing key must be an ed25519 private key in PEM, with no passphrase")


def load_public_key(pem: bytes, key_id: str) -> "Ed25519PublicKey":
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import load_pem_public_key

    with contextlib.suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := load_pem_public_key(pem), Ed25519PublicKey):
            return key
    raise BadKey(f"the trusted key {quote(key_id)} must be an ed25519 public key in PEM")


def _canonical_form(source: bytes) -> bytes:
    from xml.etree.ElementTree import ParseError, canonicalize

    try:
        return canonicalize(source.decode("utf-8-sig")).encode()
    except (ParseError, ValueError) as error:
        raise Refused(f"the document is not well-formed UTF-8 XML: {error}") from None


class _Span:
    """Byte offsets of an element: its content runs from `inside` to `closing`."""

    def __init__(self, tag: re.Match[bytes], attributes: dict[str, str]) -> None:
        self.name = tag[1]
        self.prefix = self.name[: self.name.rfind(b":") + 1]
        self.attributes = attributes
        self.empty = tag[0].endswith(b"/>")
        self.start = tag.start()
        self.inside = self.closing = self.end = tag.end()


class _PastMetadata(Exception):
    pass


def _path_to_signature(source: bytes) -> list[_Span]:
    """The elements on the way to the signature, as far as they exist. Only the metadata is read."""
    spans: list[_Span] = []
    stack: list[_Span | None] = []
    parser = expat.ParserCreate("utf-8", "}")

    def start(name: str, attributes: dict[str, str]) -> None:
        depth = len(stack)
        on_path = depth < len(_PATH) and name == f"{HARNESS_NAMESPACE}}}{_PATH[depth]}" and all(stack)
        if on_path and depth == len(spans) and (tag := _TAG.match(source, parser.CurrentByteIndex)):
            spans.append(_Span(tag, attributes))
            stack.append(spans[-1])
        elif depth <= 1:
            raise _PastMetadata
        else:
            stack.append(None)

    def end(name: str) -> None:
        if (span := stack.pop()) and not span.empty:
            span.closing = parser.CurrentByteIndex
            span.end = source.index(b">", span.closing) + 1

    def refuse_doctype(*details: object) -> None:
        raise Refused("a DOCTYPE is not allowed", code="HX-1001")

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.StartDoctypeDeclHandler = refuse_doctype
    try:
        with contextlib.suppress(_PastMetadata):
            parser.Parse(source, True)
    except expat.ExpatError as error:
        raise Refused(f"the document is not well-formed UTF-8 XML: {error}", code="HX-1001") from None
    if not spans:
        raise Refused("this is not a HarnessXML document", code="HX-1001")
    return spans


def _make_room(source: bytes) -> tuple[bytes, bytes, bytes]:
    """The text before the signature's place, the namespace prefix to use there, and the text after it."""
    spans = _path_to_signature(source)
    holder, depth = spans[-1], len(spans)
    if depth == len(_PATH):
        return source[: holder.start], spans[-2].prefix, source[holder.end :]
    newline = b"\r\n" if b"\r\n" in source[:4096] else b"\n"
    if holder.empty:
        before = source[: holder.inside - 2] + b">"
        after = newline + b"  " * (depth - 1) + b"</%b>" % holder.name + source[holder.end :]
    else:
        cut = holder.inside if depth == 1 else len(source[: holder.closing].rstrip())
        before, after = source[:cut], source[cut:]
    for level in range(depth, len(_PATH) - 1):
        indent, name = newline + b"  " * level, holder.prefix + _PATH[level].encode()
        before, after = before + indent + b"<%b>" % name, indent + b"</%b>" % name + after
    return before + newline + b"      ", holder.prefix, after
