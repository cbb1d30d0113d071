"""The released code, taken from this repository's history, and the idempotency keys that it gave.

It runs on the libraries that are installed now, so the `test` extra must keep all that it needs. A shallow
clone or an sdist lacks the commit. The tests are then skipped, and under CI=true they fail.
"""

import hashlib
import os
import subprocess
import tomllib

from support.servers import ROOT, require, unavailable

COMMIT = "9dabc7f9d5c0bce2dc3d7996baf97f851a2d5f18"
PACKAGES = ("shared", "orchestrator", "workers")


def unpack(folder):
    """Returns the environment in which Python runs the release instead of the installed code."""
    command = [require("git"), "-C", ROOT, "archive", COMMIT, "pyproject.toml", *PACKAGES]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        unavailable(f"commit {COMMIT:.7} is not here; in a shallow clone, run git fetch --unshallow")
    folder.mkdir()
    subprocess.run([require("tar"), "-x", "-C", folder], input=archive.stdout, check=True)
    _describe_distribution(folder)
    return {"PYTHONPATH": os.pathsep.join(str(folder / part) for part in (".", *PACKAGES))}


def _describe_distribution(folder):
    """Built-in steps are found by entry points, and the installed ones name today's modules."""
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    (info := folder / f"chordal-{project['version']}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: chordal\nVersion: {project['version']}\n")
    steps = (f"{name} = {target}" for name, target in project["entry-points"]["chordal.steps"].items())
    (info / "entry_points.txt").write_text("\n".join(["[chordal.steps]", *steps]))


def released_key(first_run, operation, generation=0):
    return hashlib.sha256(f"default\0{first_run}\0{operation}\0{generation}".encode()).hexdigest()[:32]
