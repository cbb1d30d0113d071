"""Creates a file whole or not at all, and can tell afterwards who created it.

An attempt writes a part, `.chordal/KEY/FENCE.part` beside the target, and hard-links it to the target's
name, which fails if the name is taken. A part with a second link was therefore published, whatever any
file holds. A part with no link can never be published, so removing it fences its attempt off. Once the
target is durable, the empty file `done` takes the part's place as the proof.

A reader that deletes the target before then takes the proof with it. So finding none shows only that the
file will not be published from now on.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from chordal_shared.errors import StepError
from chordal_shared.store.folder import make_folder, sync_file, sync_folder

RECEIPTS = ".chordal"


class Barred(Exception):
    """A probe or a later attempt has fenced this attempt off."""


class NotCreated(Exception):
    """The attempt failed before its file could be seen."""

    def __init__(self, error: OSError) -> None:
        self.error = error


class Publication:
    def __init__(self, target: Path, key: str) -> None:
        self.target = target
        self._folder = target.parent / RECEIPTS / key
        self._done = self._folder / "done"

    def create(self, fence: int, data: bytes, before_link: Callable[[], None]) -> None:
        """Returns once this attempt, or another with its key, has published the file."""
        part = self._folder / f"{fence}.part"
        try:
            self._stage(part, data)
            # Whoever bars a fence does so before looking for parts, so one of the two sees the other.
            if any(int(other.stem) >= fence for other in self._folder.glob("*.bar")):
                raise Barred
            if not self._published_before(fence):
                before_link()
                os.link(part, self.target)
        except (OSError, Barred, StepError) as error:
            # The name may be taken by an earlier attempt, and NFS can report a link that it made as failed.
            if self._withdraw(part):
                return
            if isinstance(error, OSError) and not (isinstance(error, FileNotFoundError) and error.filename2):
                raise NotCreated(error) from None
            raise Barred from None
        self._record()
        part.unlink(missing_ok=True)

    def bar(self, fence: int) -> bool:
        """Fence off this number and all lower ones. True if the file is known to have been published."""
        make_folder(self._folder)
        (self._folder / f"{fence}.bar").touch()
        for part in self._folder.glob("*.part"):
            if int(part.stem) <= fence or self._is_target(part):
                self._withdraw(part)
        sync_folder(self._folder)
        return self._done.exists()

    def _stage(self, part: Path, data: bytes) -> None:
        make_folder(self._folder)
        with part.open("xb") as file:
            file.write(data)
            file.flush()
            sync_file(file.fileno())
        sync_folder(self._folder)

    def _published_before(self, fence: int) -> bool:
        if any(int(part.stem) < fence for part in self._folder.glob("*.part")):
            return self.bar(fence - 1)
        return self._done.exists()

    def _withdraw(self, part: Path) -> bool:
        if not os.path.exists(part):
            return os.path.exists(self._done)
        with suppress(FileNotFoundError), part.open("rb") as file:
            if os.fstat(file.fileno()).st_nlink > 1:
                self._record()
            part.unlink(missing_ok=True)
            # The link may have been made between the look and the removal.
            if self._is_target(file.fileno()):
                self._record()
        return self._done.exists()

    def _is_target(self, file: Path | int) -> bool:
        with suppress(FileNotFoundError):
            return os.path.samestat(os.stat(file), self.target.lstat())
        return False

    def _record(self) -> None:
        sync_folder(self.target.parent)
        self._done.touch()
        sync_folder(self._folder)
