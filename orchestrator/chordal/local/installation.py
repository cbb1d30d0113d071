"""Finds a Redis server on this machine, or says how to install one."""

import os
import re
import shutil
import subprocess
import sys

from chordal_shared.errors import Unavailable

NAMES = ("redis-server", "valkey-server")
OLDEST = 7
CONDA_LINE = "conda install -c conda-forge redis-server"
INSTALL_LINES = {
    "brew": "brew install redis",
    "apt-get": "sudo apt-get install redis-server",
    "dnf": "sudo dnf install valkey",
    "pacman": "sudo pacman -S valkey",
    "zypper": "sudo zypper install valkey",
    "apk": "sudo apk add redis",
}


def find_server() -> str:
    return find_servers("local mode")[0]


def find_servers(needed_by: str) -> list[str]:
    """Returns each one's path. Those beside the running Python come first, as the system's may be old."""
    places = os.path.dirname(sys.executable), None
    found = (shutil.which(name, path=folders) for folders in places for name in NAMES)
    if paths := list(dict.fromkeys(map(os.path.abspath, filter(None, found)))):
        return paths
    instead = "\nOr set CHORDAL_URL to a Redis that is already running." * (needed_by == "local mode")
    raise Unavailable(
        f"{needed_by} needs redis-server ({OLDEST}.0 or later) or valkey-server, and neither is on PATH. "
        f"Install it with:\n  {install_line()}{instead}",
        code="CH-1015",
    )


def refuse_if_old(program: str) -> None:
    banner = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace").stdout
    if (version := re.search(r"v=((\d+)[\d.]*)", banner)) and int(version[2]) < OLDEST:
        raise Unavailable(
            f"local mode needs Redis {OLDEST}.0 or later, and {program} is {version[1]}. "
            f"Upgrade it, or install a newer one with:\n  {CONDA_LINE}",
            code="CH-1015",
        )


def install_line() -> str:
    if sys.platform == "darwin":
        return INSTALL_LINES["brew"]
    folders = os.pathsep.join([os.environ.get("PATH", ""), os.defpath, "/sbin"])
    lines = (line for tool, line in INSTALL_LINES.items() if shutil.which(tool, path=folders))
    return next(lines, CONDA_LINE)
