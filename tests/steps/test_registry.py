import sys

import pytest

from chordal_shared.model.attempt import Contract
from chordal_shared.settings import Settings
from chordal_shared.steps.definition import BadStep
from chordal_shared.steps.registry import Registry, load_steps

HEADER = "from chordal_shared.steps.definition import step\n"
FLEET = "unix:///never-opened.sock"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def write(folder, name, *steps, more=""):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(HEADER + "".join(f"@step({each!r})\ndef _(): pass\n" for each in steps) + more)
    return path


def own(registry):
    return [name for name in registry.names() if not name.startswith("chordal.")]


def test_steps_come_from_modules_and_files_even_if_they_share_a_function_name(tmp_path):
    write(tmp_path, "billing.py", "charge", "refund")
    file = write(tmp_path, "my steps/json.py", "mail")
    registry = load_steps(["billing", str(file), "billing.py"], Settings())
    assert own(registry) == ["charge", "mail", "refund"]
    assert registry.get("nothing") is None
    assert hasattr(sys.modules["json"], "loads")


def test_a_file_that_a_neighbour_imports_is_loaded_once(tmp_path):
    first = write(tmp_path, "lib/first.py", "one")
    second = write(tmp_path, "lib/second.py", "two", more="from first import _ as one\n")
    assert own(load_steps([str(first), str(second)], Settings())) == ["one", "two"]


def test_two_steps_of_one_name_are_refused_with_both_places(tmp_path):
    write(tmp_path, "twice.py", "pay", "pay")
    with pytest.raises(BadStep, match=r"two steps are named 'pay': .*twice.py:\d and .*twice.py:\d"):
        load_steps(["twice"], Settings())


@pytest.mark.parametrize("spec", ["absent", "absent.steps", "absent.py", "no/such.py"])
def test_a_missing_module_is_named_without_a_traceback(spec):
    with pytest.raises(BadStep, match=f"^--steps {spec}: there is no such [^\n]*$"):
        load_steps([spec], Settings())


@pytest.mark.parametrize("line", ["import not_installed_here", "raise SystemExit(3)", "def broken(:"])
def test_an_import_error_shows_only_the_users_traceback(tmp_path, line):
    write(tmp_path, "faulty.py", more=line)
    with pytest.raises(BadStep, match=r'faulty.py", line 2') as caught:
        load_steps(["faulty"], Settings())
    assert "registry.py" not in str(caught.value) and "importlib" not in str(caught.value)


def test_a_fleet_serves_built_in_steps_only_as_allowed():
    closed, opened = (load_steps([], Settings(url=FLEET, allow=allow)) for allow in ((), ("chordal.shell",)))
    assert (closed.get("chordal.shell"), closed.names()) == (None, [])
    assert "CHORDAL_ALLOW" in closed.why_missing("chordal.shell")
    assert opened.names() == ["chordal.shell"]
    assert (
        load_steps([], Settings(url=FLEET, local=True)).get("chordal.container").name == "chordal.container"
    )


def test_importing_a_built_in_step_does_not_serve_it(tmp_path):
    write(tmp_path, "uses.py", more="from chordal_workers.backends.shell import shell\n")
    assert load_steps(["uses"], Settings(url=FLEET)).get("chordal.shell") is None


def test_built_in_names_are_reserved(tmp_path):
    write(tmp_path, "taken.py", "chordal.shell")
    with pytest.raises(BadStep, match="reserved"):
        load_steps(["taken"], Settings())


def test_the_code_digest_is_of_the_file_as_it_was_loaded(tmp_path):
    files = [
        write(tmp_path, f"{folder}/work.py", "work", more=more)
        for folder, more in zip("abc", ["", "", "N = 2"], strict=True)
    ]
    steps = [load_steps([str(file)], Settings()).get("work") for file in files]
    files[0].write_text("edited")
    assert steps[0].code_digest == steps[1].code_digest != steps[2].code_digest
    assert len(steps[0].code_digest) == 16


def test_only_built_in_steps_have_a_contract_without_a_worker():
    registry = Registry(allow=["*"])
    assert (registry.get("chordal.shell").contract_for({}), registry.get("billing.charge")) == (
        Contract(),
        None,
    )
