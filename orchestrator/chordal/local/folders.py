"""Where local mode keeps what a home's file system may be unable to hold: locks and a socket."""

import errno
import hashlib
import os
import stat
from pathlib import Path

from chordal.witness.locks import prove_locks
from chordal_shared.store.folder import make_private_folder


def lock_folder(home: Path) -> Path:
    """The home itself, unless locks do not work there, as on some network and container mounts."""
    try:
        prove_locks(home)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ENOENT):
            return home  # That says nothing of its locks, and every command must choose the same folder.
        make_own_folder(elsewhere := own_temporary_path(os.path.realpath(home)))
        return elsewhere
    return home


def own_temporary_path(name: str) -> Path:
    """A short path that stands for `name`, in a folder that only this user can enter."""
    # Not TMPDIR, which can be long, and can differ between two commands.
    make_own_folder(folder := Path(f"/tmp/chordal-{os.getuid()}"))
    return folder / hashlib.sha256(os.fsencode(name)).hexdigest()[:24]


def make_own_folder(folder: Path) -> None:
    make_private_folder(folder)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(f"{folder} is not a folder that this user owns")
    folder.chmod(0o700)
