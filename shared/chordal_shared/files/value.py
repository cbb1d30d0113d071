"""`File` and `Folder`, as steps and clients see them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import IO, TYPE_CHECKING, Any, ClassVar, Protocol, Self

from chordal_shared.files.locations import absolute, is_url, name_in
from chordal_shared.files.reference import FileRef, as_ref, replace_refs

if TYPE_CHECKING:
    from pathlib import Path

_PROCESS_KEY = os.urandom(32)
"""Signs the JSON of a file that has only been named, until a workspace has read it."""


class Opener(Protocol):
    """What gives files their local paths."""

    was_asked_for_a_place: bool
    """Whether the `place` of one of its files has been read, so that a result may depend on it."""

    def is_genuine(self, ref: FileRef) -> bool: ...

    def path_of(self, ref: FileRef) -> str: ...

    def copy_to(self, ref: FileRef, target: str) -> None: ...


OPENER: ContextVar[Opener | None] = ContextVar("opener", default=None)
_TEXT_NAMES_FILES: ContextVar[bool] = ContextVar("text names files", default=False)
opener_of_attempt: Callable[[], Opener | None] = lambda: None  # noqa: E731
"""A worker replaces it, so that an attempt with no files has nothing to set up."""


class FileValue(os.PathLike[str]):
    """What `File` and `Folder` have in common."""

    kind: ClassVar[str]
    _opener: Opener | None = None

    def __init__(self, path: "str | os.PathLike[str]", name: str | None = None) -> None:
        """`path` may be a URL. `name` is what later steps know it by, and is the path's last part if None."""
        if isinstance(path, type(self)) and name in (None, path.name):
            self._ref: FileRef = path._ref
            self._opener = path._opener
            return
        place = absolute(os.fsdecode(path))
        name = name_in(place) if name is None else name
        if name in ("", ".", "..") or "/" in name or "\0" in name:
            raise ValueError(f"{name!r} cannot be the name of a {self.kind}")
        self._ref = FileRef("", name, 0, "", place, folder=self.kind == "folder")

    @property
    def name(self) -> str:
        return self._ref.name

    @property
    def stem(self) -> str:
        return os.path.splitext(self.name)[0]

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1]

    @property
    def place(self) -> str | None:
        """The path or URL at which it lies, or None if it is in the store."""
        if self._opener:
            self._opener.was_asked_for_a_place = True
        return self._ref.place

    @property
    def size(self) -> int:
        """In bytes. A folder's is that of all its files."""
        return self._described().size

    @property
    def digest(self) -> str:
        """`sha256:` and 64 hex digits."""
        return self._described().digest

    @property
    def path(self) -> "Path":
        """A local path to read it at. It is fetched, or checked, when this is first asked for."""
        from pathlib import Path

        return Path(self)

    def __fspath__(self) -> str:
        ref = self._ref
        if not ref.digest and not is_url(ref.place or ""):
            return ref.place or ""
        return self._its_opener().path_of(ref)

    def exists(self) -> bool:
        return self.path.exists()

    def stat(self) -> os.stat_result:
        """That of its `path`. Its `size` is known without fetching it."""
        return self.path.stat()

    def copy_to(self, target: "str | os.PathLike[str]") -> "Path":
        """Makes a copy at the path, or in it if it is a folder. The copy appears whole or not at all."""
        from pathlib import Path

        from chordal_shared.files.scratch import drafts_in

        path = Path(target, self.name) if os.path.isdir(target) else Path(target)
        path.parent.mkdir(parents=True, exist_ok=True)
        with drafts_in(path.parent) as beside:
            self._its_opener().copy_to(self._described(), draft := os.path.join(beside, "copy"))
            os.replace(draft, path)
        return path

    def __str__(self) -> str:
        return self.__fspath__()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._ref.place or self.name!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FileValue) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __lt__(self, other: "FileValue") -> bool:
        return self._identity() < other._identity()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A step's own child process gets the local path."""
        return type(self), (os.fspath(self), self.name)

    def to_json(self) -> dict[str, Any]:
        """Its reference. That of a file that has only been named means nothing to another process."""
        return (self._ref if self._ref.digest else self._ref.signed(_PROCESS_KEY)).to_json()

    @classmethod
    def read(cls, given: Any) -> Self:
        """Takes one of this kind, a path object or a reference. Raises `ValueError` for anything else."""
        found = given if isinstance(given, FileValue) else from_reference(given)
        if isinstance(found, cls):
            return found
        if found is not None:
            raise ValueError(f"is a {found.kind}, not a {cls.kind}")
        if isinstance(given, os.PathLike) or (isinstance(given, str) and _TEXT_NAMES_FILES.get()):
            try:
                return cls(given)
            except ValueError as error:
                raise ValueError(f"cannot name a {cls.kind} ({error})") from None
        advice = f"; a step gives one as {cls.__name__}(path)" * isinstance(given, str)
        raise ValueError(f"is not a {cls.kind} that a step or a client of this fleet has given{advice}")

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        writer = core_schema.plain_serializer_function_ser_schema(written, when_used="json")
        return core_schema.no_info_plain_validator_function(cls.read, serialization=writer)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, str]:
        return {"type": "object", "title": cls.__name__}

    def _its_opener(self) -> Opener:
        from chordal_shared.files.places import LoneOpener

        self._opener = self._opener or current_opener() or LoneOpener(trusts=not self._ref.digest)
        return self._opener

    def _identity(self) -> tuple[str, str, bool]:
        return self.name, self._ref.digest or self._ref.place or "", self._ref.folder

    def _described(self) -> FileRef:
        """One that has only been named may still be being written, so it is looked at each time."""
        from chordal_shared.files import places

        ref = self._ref
        return ref if ref.digest else places.describe(ref.place or "", ref.name, folder=ref.folder)


class File(FileValue):
    """A file as a value. It can be used wherever a path can."""

    kind = "file"

    def open(self, mode: str = "r", encoding: str | None = None, **options: Any) -> IO[Any]:
        """Opens it as `open` does. Text is UTF-8, and a byte order mark is skipped."""
        default = None if "b" in mode else "utf-8-sig" if mode.strip("t") == "r" else "utf-8"
        return open(self, mode, encoding=encoding or default, **options)

    def read_bytes(self) -> bytes:
        return self.path.read_bytes()

    def read_text(self, encoding: str = "utf-8-sig", errors: str | None = None) -> str:
        return self.path.read_text(encoding, errors)


class Folder(FileValue):
    """A folder as a value, with all that it holds. It can be used wherever a path can."""

    kind = "folder"

    def __truediv__(self, part: "str | os.PathLike[str]") -> "Path":
        return self.path / part

    def iterdir(self) -> "list[Path]":
        return sorted(self.path.iterdir())

    def glob(self, pattern: str) -> "list[Path]":
        return sorted(self.path.glob(pattern))

    def rglob(self, pattern: str) -> "list[Path]":
        return sorted(self.path.rglob(pattern))

    def files(self, pattern: str = "**/*") -> list[File]:
        """Its files that match the pattern, in the order of their paths."""
        return [File(path) for path in self.glob(pattern) if path.is_file()]


@contextmanager
def text_naming_files() -> Iterator[None]:
    """Takes text for a path where a file is wanted. It is for a client's own values, and never a step's."""
    token = _TEXT_NAMES_FILES.set(True)
    try:
        yield
    finally:
        _TEXT_NAMES_FILES.reset(token)


def with_paths(data: Any) -> Any:
    """JSON for a document or another process: each file that has only been named becomes its path."""
    return replace_refs(data, lambda ref: ref.place if is_only_named(ref) else ref.to_json())


def named(ref: FileRef) -> dict[str, Any]:
    """The JSON of whatever is at an outside file's place when it is next read."""
    return (Folder if ref.folder else File)(ref.place or "", ref.name).to_json()


def written(value: Any) -> Any:
    """A fallback for JSON encoders."""
    if not isinstance(value, FileValue):
        raise TypeError(f"it holds a {type(value).__name__}, which JSON cannot hold")
    return value.to_json()


def current_opener() -> Opener | None:
    return OPENER.get() or opener_of_attempt()


def is_only_named(ref: FileRef) -> bool:
    """Whether this process wrote it, for a file that has yet to be read."""
    return not ref.digest and ref.is_signed_with(_PROCESS_KEY)


def from_reference(value: Any) -> File | Folder | None:
    """The file that a JSON value stands for. Where there is no opener, it is one that cannot be opened."""
    if (ref := as_ref(value)) is None:
        return None
    opener = current_opener()
    if not (is_only_named(ref) or (ref.digest and (opener is None or opener.is_genuine(ref)))):
        return None
    found = Folder.__new__(Folder) if ref.folder else File.__new__(File)
    found._ref, found._opener = ref, opener
    return found
