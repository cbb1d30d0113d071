"""Notices a command that printed nothing for its file, because it works in place, as gzip and `sed -i` do."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from chordal_shared.errors import Failure
from chordal_shared.files.places import edit_state
from chordal_workers.attempt.failures import Unusable
from chordal_workers.backends.command_files import NOT_MADE, Output


class PrintedOutput:
    """The output that gets standard output, at `path`. Make it before the command starts."""

    def __init__(self, output: Output, path: Path, inputs: Iterable[Path]) -> None:
        self.output, self.path = output, path
        self._inputs = {given: _state_of(given) for given in inputs}
        self._folders = {folder: _state_of(folder) for folder in {given.parent for given in self._inputs}}
        self._began = path.parent.stat().st_ctime_ns  # By the file system's clock, which lags.

    def check(self) -> None:
        """Raises `Unusable` if it is empty, and the command has changed an input or written beside one."""
        if not self.path.is_file() or self.path.stat().st_size:
            return
        deeds = [f"wrote {name!r} beside its input" for name in self._written_beside()[:1]]
        for given, before in self._inputs.items():
            if (after := _state_of(given)) != before:
                deeds.append(f"{'changed' if after else 'removed'} {given.name!r}")
        if deeds:
            out = f"{{{self.output.placeholder}}}"
            advice = f"have it write to {out} or to standard output"
            message = f"the command printed nothing for {out}, and {' and '.join(deeds[:2])}; {advice}"
            raise Unusable(Failure(NOT_MADE, message))

    def _written_beside(self) -> list[str]:
        """The new files that are named after an input."""
        found, stems = [], {given.stem for given in self._inputs}
        for folder, before in self._folders.items():
            for other in folder.iterdir() if _state_of(folder) not in (before, None) else ():
                is_alike = not stems.isdisjoint((other.name, other.stem, Path(other.stem).stem))
                with suppress(OSError):
                    if is_alike and other not in self._inputs and other.stat().st_ctime_ns >= self._began:
                        found.append(other.name)
        return found


def _state_of(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        return edit_state(path.stat())
    return None
