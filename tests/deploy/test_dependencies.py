"""What pyproject.toml says of the libraries that the source uses."""

import ast
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.cli import chordal
from support.fleet import Fleet
from support.servers import ROOT

PACKAGES = [ROOT / "shared/chordal_shared", ROOT / "orchestrator/chordal", ROOT / "workers/chordal_workers"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [
    listed
    for name, listed in PROJECT["optional-dependencies"].items()
    if name not in ("test", "bench", "lint")
]
REQUIRED = {
    canonicalize_name(requirement.name): {clause.operator for clause in requirement.specifier}
    for listed in (PROJECT["dependencies"], *EXTRAS)
    for requirement in map(Requirement, listed)
}


def imported():
    for path in (path for package in PACKAGES for path in package.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


def test_every_library_that_the_source_imports_is_declared_with_a_lower_bound():
    own = {package.name for package in PACKAGES} | {"pytest"}  # Only pytest itself loads the plug-in.
    providers = packages_distributions()
    undeclared = {
        module
        for module in set(imported()) - sys.stdlib_module_names - own
        if not REQUIRED.keys() & map(canonicalize_name, providers[module])
    }
    assert undeclared == set()
    assert [name for name, operators in REQUIRED.items() if ">=" not in operators] == []


def test_libraries_whose_private_parts_are_used_have_an_upper_bound():
    assert all("<" in REQUIRED[name] for name in ("billiard", "celery", "flower", "kombu", "tornado"))


def test_every_module_can_be_imported():
    modules = [
        ".".join(path.relative_to(package.parent).with_suffix("").parts)
        for package in PACKAGES
        for path in package.rglob("[a-z]*.py")
    ]
    done = subprocess.run(
        [sys.executable, "-c", f"import {', '.join(modules)}"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("command", "library", "module", "part"),
    [
        (["worker"], "celery", "celery.app.trace", "build_tracer"),
        (["worker"], "kombu", "kombu.transport.redis", "Channel._in_poll"),
        (["flower", "--port=0"], "flower", "flower.app", "Flower.update_workers"),
    ],
)
def test_a_library_that_lacks_a_private_part_is_refused_at_start(tmp_path, command, library, module, part):
    (tmp_path / "sitecustomize.py").write_text(f"import celery.apps.worker, {module}\ndel {module}.{part}\n")
    with Fleet(tmp_path) as fleet:
        result = chordal(*command, fleet=fleet, env={"PYTHONPATH": str(tmp_path)})
    assert result.status and "Traceback" not in result.err
    assert "CH-1035" in result.err and f"Install a version of {library}" in result.err and part in result.err
