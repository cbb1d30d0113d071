"""Finds the code that a step rests on: the project's modules that it imports, and the installed packages.

Imports are read from the source and never run, so one inside a function counts before it has been reached.
"""

import ast
import hashlib
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

_OWN_PACKAGES = ("chordal", "chordal_shared", "chordal_workers")
_INSTALL_FOLDERS = ("site-packages", "dist-packages")
_IMPORTERS = ("import_module", "__import__")
_FINDS_ITS_OWN_MODULES = re.compile(rb"^[ \t]+sys\.path\.|spec_from_file_location|run_path", re.MULTILINE)
"""Such a module may load any file of the project, by a way that cannot be followed before it runs."""


class Code:
    """All that the given source files import, however indirectly, as it is on disk now.

    `search` has the folders to look in before this process's own `sys.path`.
    """

    def __init__(self, sources: Iterable[Path], search: Iterable[Path] = ()) -> None:
        self._search = list(map(str, search))
        self.versions: dict[str, str] = {}
        """Of the packages that the modules import, and of those that these require."""
        self._digests: dict[Path, str] = {}
        self._package_files: set[Path] = set()
        self._waiting = list(sources)
        self._home = self._waiting[0].parent if self._waiting else Path()
        # A project that is installed is still edited without a new version.
        self._own = {folder for path in self._waiting for folder in _packages_round(path)}
        self._waiting += (folder / "__init__.py" for folder in self._own)
        while self._waiting:
            self._read(self._waiting.pop())

    @property
    def files(self) -> list[Path]:
        return list(self._digests)

    @property
    def modules(self) -> dict[str, str]:
        """The digest of each of the project's files, under a name that does not depend on where it lies."""
        return {os.path.relpath(path, self._home): digest for path, digest in self._digests.items()}

    def changed_since(self, moment: float) -> Path | None:
        """A file that has been written or removed since then, if there is one."""
        for path in (*self._digests, *self._package_files):
            if not path.exists() or path.stat().st_ctime > moment:
                return path
        return None

    def _read(self, path: Path) -> None:
        if path in self._digests or not path.is_file():
            return
        text = path.read_bytes()
        self._digests[path] = hashlib.sha256(text).hexdigest()
        if path.suffix != ".py" or not self._own.isdisjoint(_own_folders()):
            self._add_version("chordal")
            return
        try:
            tree = ast.parse(text)
        except (SyntaxError, ValueError):
            return  # It cannot be imported either.
        if _FINDS_ITS_OWN_MODULES.search(text) and path.is_relative_to(self._home):
            self._follow(path, "*")
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._follow(path, alias.name)
            elif isinstance(node, ast.ImportFrom):
                module = "." * node.level + (f"{node.module}." if node.module else "")
                for alias in node.names:
                    self._follow(path, module + alias.name)
            elif isinstance(node, ast.Call) and _name_of(node.func) in _IMPORTERS:
                self._follow(path, _imported_by(node))

    def _follow(self, importer: Path, name: str) -> None:
        """Adds an import. `name` may begin with dots, and end in an attribute or in `*` for all there."""
        level, parts = len(name) - len(name.lstrip(".")), name.lstrip(".").split(".")
        if name == "*":
            folders = [importer.parent, *_packages_round(importer)][-1:]
        elif level:
            folders = list(importer.parents)[level - 1 : level]
            self._waiting += (folder / "__init__.py" for folder in folders)
        else:
            folders = self._enter(self._project_module(parts.pop(0)))
        for part in parts:
            if part == "*":
                self._waiting += (path for folder in folders for path in _modules_under(folder))
            elif folders:
                folders = self._enter(PathFinder.find_spec(part, list(map(str, folders))))

    def _enter(self, spec: ModuleSpec | None) -> list[Path]:
        """Adds the module, and returns the folders of its submodules."""
        if spec and spec.has_location and spec.origin:
            self._waiting.append(Path(spec.origin))
        return list(map(Path, spec.submodule_search_locations or ())) if spec else []

    def _project_module(self, name: str) -> ModuleSpec | None:
        """Finds a top-level module. For one that belongs to a package, it notes the version instead."""
        if name in _OWN_PACKAGES:
            self._add_version("chordal")
            return None
        try:
            spec = PathFinder.find_spec(name, self._search) or find_spec(name)
        except (ImportError, ValueError):
            return None
        if spec is None or not (spec.has_location or spec.submodule_search_locations):
            return None
        locations = list(map(Path, spec.submodule_search_locations or [spec.origin or ""]))
        if name in sys.stdlib_module_names and locations[0].is_relative_to(Path(os.__file__).parent):
            return None
        released = [self._add_owners(location.parent, name) for location in locations]
        if not all(released) or not self._own.isdisjoint(locations):
            return spec
        if spec.origin:
            self._package_files.add(Path(spec.origin))
        return None

    def _add_owners(self, folder: Path, module: str) -> bool:
        """Whether the module is part of a release, so that its version stands for its code."""
        owners = _owners_in(folder).get(module, [])
        for owner in owners:
            self._add_package(owner)
        from_an_index = not any(owner.read_text("direct_url.json") for owner in owners)
        return bool(owners) and from_an_index and folder.name in _INSTALL_FOLDERS

    def _add_version(self, name: str) -> None:
        if name not in self.versions:
            self.versions[name] = metadata.version(name)

    def _add_package(self, package: metadata.Distribution) -> None:
        waiting = [package]
        while waiting:
            name, version, required = _described(waiting.pop())
            if name not in self.versions:
                self.versions[name] = version
                waiting += filter(None, map(_installed, required if name != "chordal" else ()))


def _packages_round(path: Path) -> Iterator[Path]:
    """The folders of the packages that a module is in, innermost first."""
    for folder in path.parents:
        if not (folder / "__init__.py").is_file():
            return
        yield folder


def _own_folders() -> list[Path]:
    modules = filter(None, map(sys.modules.get, _OWN_PACKAGES))
    return [Path(module.__file__ or "").parent for module in modules]


def _name_of(function: ast.expr) -> str | None:
    return getattr(function, "attr", None) or getattr(function, "id", None)


def _imported_by(call: ast.Call) -> str:
    """The module that a call imports. A name worked out at run time stands for all that it could be."""
    name = call.args[0] if call.args else None
    if isinstance(name, ast.Constant):
        return str(name.value)
    start = name.values[0] if isinstance(name, ast.JoinedStr) and name.values else getattr(name, "left", None)
    prefix = str(start.value) if isinstance(start, ast.Constant) else ""
    return prefix[: prefix.rfind(".") + 1] + "*"


def _modules_under(folder: Path) -> Iterator[Path]:
    if folder.name in _INSTALL_FOLDERS:
        return
    for parent, folders, names in os.walk(folder):
        folders[:] = [
            name for name in folders if name.isidentifier() and not Path(parent, name, "pyvenv.cfg").exists()
        ]
        yield from (Path(parent, name) for name in names if name.endswith(".py"))


@cache
def _owners_in(folder: Path) -> dict[str, list[metadata.Distribution]]:
    """The packages installed in a folder, by the top-level modules that they provide."""
    owners = defaultdict(list)
    for package in metadata.distributions(path=[str(folder)]):
        listed = package.read_text("top_level.txt") or package.read_text("RECORD")
        modules = set(re.findall(r"^\w+", listed, re.MULTILINE)) if listed else {_described(package)[0]}
        for module in modules:
            owners[module].append(package)
    return owners


@cache
def _installed(name: str) -> metadata.Distribution | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.distribution(name)
    return None


@cache
def _described(package: metadata.Distribution) -> tuple[str, str, list[str]]:
    """Its name, its version, and the packages that it may use, with any of its extras."""
    fields = package.metadata
    names = (re.match(r"[\w.-]+", line) for line in package.requires or ())
    return re.sub(r"[-_.]+", "_", fields["Name"] or "").lower(), fields["Version"], [n[0] for n in names if n]
