"""The JSON that stands for a file or a folder in a value. Nothing here does I/O.

    {"$file": MAC, "name": "a.bam", "size": 9, "digest": "sha256:...", "place": "s3://acme/a.bam"}

Any data may have this shape, so a reference is followed only if its MAC was made with the store's key.
"""

import hashlib
import hmac
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from chordal_shared.errors import ChordalError, Failure

KEY = "$file"
MARK = b'"$file"'
"""A JSON text without this holds no file."""

NO_STORE = "CH-4380"
UNREADABLE = "CH-4381"
CHANGED = "CH-4382"
LOST = "CH-4383"
INPUT_WRITTEN = "CH-4384"
NOT_MOVED = "CH-4385"
ONLY_A_PATH = "CH-4420"


class FileError(ChordalError):
    """A file cannot be read or kept, or is not what it was."""

    code = UNREADABLE

    @property
    def failure(self) -> Failure:
        return Failure(self.code, self.message, "transient" if self.code == NOT_MOVED else "invalid_input")


class FileRef(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """`place` is an absolute path or a URL, or None for the store. `digest` is empty until it is read."""

    mac: str = msgspec.field(name=KEY)
    name: str
    size: int
    digest: str
    place: str | None = None
    folder: bool = False
    executable: bool = False

    @property
    def kind(self) -> str:
        return "folder" if self.folder else "file"

    def to_json(self) -> dict[str, Any]:
        data: dict[str, Any] = msgspec.to_builtins(self)
        return data

    def signed(self, key: bytes) -> "FileRef":
        text = ascii((self.name, self.size, self.digest, self.place, self.folder, self.executable))
        return replace(self, mac=hmac.digest(key, text.encode(), "sha256")[:16].hex())

    def is_signed_with(self, key: bytes) -> bool:
        return self.mac.isascii() and hmac.compare_digest(self.mac, self.signed(key).mac)


class Member(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One entry of a folder: a file, a `link` to another entry, or else an empty folder."""

    path: str
    digest: str = ""
    size: int = 0
    executable: bool = False
    link: str | None = None


def listing_of(members: list[Member]) -> bytes:
    """The text whose digest is a folder's."""
    return msgspec.json.encode(sorted(members, key=lambda member: member.path))


def read_listing(text: bytes) -> list[Member]:
    return msgspec.json.decode(text, type=list[Member])


def folder_ref(name: str, members: list[Member], place: str | None = None) -> FileRef:
    size = sum(member.size for member in members)
    digest = "sha256:" + hashlib.sha256(listing_of(members)).hexdigest()
    return FileRef("", name, size, digest, place, folder=True)


def member_ref(folder: FileRef, member: Member) -> FileRef:
    """A reference, with no MAC, to a file of a folder."""
    place = folder.place and f"{folder.place.rstrip('/')}/{member.path}"
    return FileRef("", member.path, member.size, member.digest, place, executable=member.executable)


def as_ref(value: Any) -> FileRef | None:
    """The reference that a JSON value has the shape of."""
    if type(value) is not dict or KEY not in value:
        return None
    try:
        return msgspec.convert(value, FileRef)
    except msgspec.ValidationError:
        return None


def refs_in(value: Any) -> Iterator[FileRef]:
    """Each reference in a JSON value, in order."""
    if isinstance(value, dict | list | tuple):
        if ref := as_ref(value):
            yield ref
        else:
            for part in value.values() if isinstance(value, dict) else value:
                yield from refs_in(part)


def refs_in_text(text: bytes) -> list[FileRef]:
    return list(refs_in(msgspec.json.decode(text))) if MARK in text else []


def replace_refs(value: Any, change: Callable[[FileRef], Any]) -> Any:
    """A copy of a JSON value, with what `change` gives in the place of each reference."""
    if isinstance(value, dict):
        ref = as_ref(value)
        return change(ref) if ref else {key: replace_refs(part, change) for key, part in value.items()}
    return [replace_refs(part, change) for part in value] if isinstance(value, list | tuple) else value


def by_content(value: Any) -> Any:
    """The value as it is compared with another: a file is its name and content, wherever it lies."""
    return replace_refs(value, lambda ref: replace(ref, mac="", place=None).to_json())
