"""What of a step's code the cache's key covers."""

import sys

import pytest

from chordal_shared.cache import code
from chordal_shared.cache.code import Code
from chordal_shared.cache.keys import CodeChanged, code_key, texts_of
from chordal_shared.model.plan import Graph, Node
from chordal_shared.settings import Settings
from chordal_shared.steps.registry import load_steps
from support.servers import wait_until


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), str(tmp_path / "site-packages"), *sys.path])

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        for remembered in (code._owners_in, code._installed):
            remembered.cache_clear()
        sys.path_importer_cache.clear()

    return write


def package(name, version, *requires):
    metadata = f"Name: {name}\nVersion: {version}\n" + "".join(f"Requires-Dist: {r}\n" for r in requires)
    return {
        f"site-packages/{name}/__init__.py": "",
        f"site-packages/{name}-1.dist-info/METADATA": metadata,
        f"site-packages/{name}-1.dist-info/RECORD": f"{name}/__init__.py,,\n",
    }


@pytest.mark.parametrize(
    ("source", "others"),
    [
        ("import helper", {"helper.py": "import wording", "wording.py": "import helper"}),
        ("def step():\n    from wording import TEXT", {"wording.py": ""}),
        ("from lib import a", {"lib/__init__.py": "", "lib/a.py": "from . import b", "lib/b.py": ""}),
        ("import lib.deep.a", {"lib/deep/a.py": "from ..b import TEXT", "lib/b.py": ""}),
        ("from lib import *", {"lib/__init__.py": "__all__ = ['a']", "lib/a.py": ""}),
        ("importlib.import_module('wording')", {"wording.py": ""}),
        ("import_module(f'lib.{language}')", {"lib/en.py": "", "lib/de.py": ""}),
        ("import broken", {"broken.py": "def ("}),
    ],
)
def test_every_module_of_the_project_that_is_imported_counts(write, tmp_path, source, others):
    write({"my_steps.py": f"import json, missing\n{source}", "unrelated.py": "", **others})

    assert set(Code([tmp_path / "my_steps.py"]).modules) == {"my_steps.py", *others}


@pytest.mark.parametrize("source", ["import_module(name)", "def f():\n  sys.path.append('lib')\n  import a"])
def test_a_module_found_at_run_time_could_be_any(write, tmp_path, source):
    write({"my_steps.py": source, "lib/a.py": "", "env/pyvenv.cfg": "", "env/b.py": ""})

    assert set(Code([tmp_path / "my_steps.py"]).modules) == {"my_steps.py", "lib/a.py"}


def test_imported_packages_and_those_that_they_require_count_by_version(write, tmp_path):
    packages = package("frames", "2.0", "Arrays>=1", "absent") | package("arrays", "1.5")
    write({"my_steps.py": "import frames.io", **packages, **package("unrelated", "1")})

    found = Code([tmp_path / "my_steps.py"])

    assert (list(found.modules), found.versions) == (["my_steps.py"], {"frames": "2.0", "arrays": "1.5"})


def test_an_installed_project_counts_by_content(write, tmp_path):
    write({**package("shop", "1"), "site-packages/shop/a.py": "import shop.b", "site-packages/shop/b.py": ""})

    assert set(Code([tmp_path / "site-packages/shop/a.py"]).modules) == {"__init__.py", "a.py", "b.py"}


def test_a_worker_whose_files_were_edited_has_no_key(write, tmp_path):
    steps = "from chordal import step\n@step('lazy')\ndef lazy():\n    import wording\n"
    write({"lazy_steps.py": steps, "wording.py": "TEXT = 1"})
    registry = load_steps([str(tmp_path / "lazy_steps.py")], Settings())
    before = code_key(registry, "lazy")

    def is_noticed():
        write({"wording.py": "TEXT = 2"})  # Again, until the file system's clock has ticked.
        try:
            code_key(registry, "lazy")
        except CodeChanged:
            return True

    wait_until(is_noticed, "the edit to be noticed")
    assert code_key(load_steps([str(tmp_path / "lazy_steps.py")], Settings()), "lazy").code != before.code


@pytest.mark.parametrize("command", ["python tools/count.py", "python3 -m tools.count"])
def test_what_a_commands_script_imports_counts(write, tmp_path, monkeypatch, command):
    write({"tools/count.py": "import tools.words, near", "tools/words.py": "", "tools/near.py": ""})
    monkeypatch.chdir(tmp_path)
    node = Node("count", "task", "chordal.shell", config={"command": command})

    assert {"tools/words.py", "tools/near.py"} <= set(texts_of(node, Graph("w", {}, ())))
