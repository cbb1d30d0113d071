"""Temporary folders whose names say which slot made them, so that they can be removed if it is killed."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Collection
from contextlib import suppress

SLOT_VARIABLE = "CHORDAL_SLOT"


def scratch_folder() -> "tempfile.TemporaryDirectory[str]":
    prefix = _prefix(os.environ.get(SLOT_VARIABLE, ""))
    return tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True)


def is_in_scratch(path: str) -> bool:
    """Whether the path is in one of these folders, so that it will not last."""
    return re.search(r"/chordal-[0-9a-f]{12}-\w{8}/", path + "/") is not None and "://" not in path


def remove_folders_of(slots: Collection[str]) -> None:
    """Call it once the slots, and all that they started, are gone."""
    prefixes = tuple(map(_prefix, slots))
    with suppress(OSError), os.scandir(tempfile.gettempdir()) as entries:
        for entry in entries:
            if entry.name.startswith(prefixes):
                shutil.rmtree(entry.path, ignore_errors=True)


def _prefix(slot: str) -> str:
    return f"chordal-{hashlib.sha256(slot.encode()).hexdigest()[:12]}-"
