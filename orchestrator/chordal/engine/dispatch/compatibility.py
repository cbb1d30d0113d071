"""The check by which a library whose private parts have moved is refused, instead of half working."""

from importlib.metadata import version

from chordal_shared.errors import ChordalError


class Incompatible(ChordalError):
    """An installed library is not built as Chordal expects."""

    code = "CH-1035"

    def __init__(self, library: str, part: str) -> None:
        super().__init__(
            f"{library} {version(library)} has no {part}, which Chordal needs. "
            f"Install a version of {library} that Chordal's requirements allow."
        )


def require(library: str, owner: object, *names: str) -> None:
    """Raises `Incompatible` unless `owner`, a part of the library, has each of the attributes."""
    for name in names:
        if not hasattr(owner, name):
            raise Incompatible(library, f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
