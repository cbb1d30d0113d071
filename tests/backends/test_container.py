import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from chordal import File
from chordal_shared.model.plan import Artifact, Resource, Security
from chordal_workers.backends import container_engine
from support.performing import Bench, interrupting, outputs_of


class Engine:
    def __init__(self, folder):
        self.folder = folder
        program = folder / "docker"
        script = Path(__file__).with_name("engine_stand_in.py")
        program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "{script}" "$@"\n')
        program.chmod(0o755)
        (folder / "shared").mkdir()
        (folder / "setup").touch()
        self.bench = Bench(container_engine=str(program), container_mounts=(str(folder / "shared"),))

    def run(self, command, inputs=None, config=None, **options):
        config = {"image": "tools:1", "command": command, **(config or {})}
        return self.bench.perform("chordal.container", inputs, config=config, **options)

    def calls(self):
        path = self.folder / "calls"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def flags(self):
        return json.loads((self.folder / "run.json").read_text())


@pytest.fixture
def engine(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("CALLER", "1000:100")
    monkeypatch.setattr(
        container_engine, "os", SimpleNamespace(environ=os.environ, getuid=lambda: 1000, getgid=lambda: 100)
    )
    monkeypatch.chdir(tmp_path)
    return Engine(tmp_path)


def test_a_container_is_confined_by_default_and_its_image_is_recorded(engine):
    report = engine.run("cat", {"n": 1}, outputs={"n": "integer"}, security=Security(isolation="container"))
    flags = engine.flags()
    assert outputs_of(report) == {"n": 1}
    assert (flags["network"], flags["cap_drop"], flags["read_only"], flags["mount"]) == (
        "none",
        "ALL",
        True,
        [],
    )
    assert flags["image"] == report.facts["image_id"] == "sha256:" + "ab" * 32
    assert [call[0] for call in engine.calls()] == ["info", "image", "pull", "image", "run"]


def test_a_credential_reaches_the_container_but_no_argument_list(engine, monkeypatch):
    monkeypatch.setenv("BANK_KEY", "open sesame")
    bank = Resource("bank", "service", credential_ref="BANK_KEY")
    report = engine.run("printenv KEY", config={"credential.KEY": "bank"}, resources=[bank])
    assert report.log.endswith("***\n") and "sesame" not in str(engine.calls())


def test_mounts_are_read_only_unless_asked_and_artifacts_are_published(engine):
    config = {"mount.a": "shared:/data-a", "mount.b": "shared:/data-b:rw"}
    (engine.folder / "shared/in").write_text("hello")
    target = Artifact("copy", "report", uri=str(engine.folder / "out"))
    engine.run("cp /data-a/in {artifact.copy}", config=config, artifacts=[(target, "out")])
    source = f"type=bind,source={engine.folder.resolve() / 'shared'}"
    assert engine.flags()["mount"][:2] == [f"{source},target=/data-a,readonly", f"{source},target=/data-b"]
    assert (engine.folder / "out").read_text() == "hello"


@pytest.mark.parametrize(
    "config",
    [
        {"mount.x": ".:/data"},
        {"mount.x": "shared/..:/data"},
        {"mount.x": "shared/link:/data"},
        {"mount.x": "shared/absent:/data"},
        {"mount.x": "shared:/data,source=other"},
        {"mount.x": "shared:/"},
        {"network": "host"},
        {"network": "container:other"},
        {"network": "bridge"},
        {"image": "--privileged"},
        {"privileged": "true"},
    ],
    ids=str,
)
def test_an_unchecked_way_out_is_declined_before_the_engine_is_called(engine, config):
    (engine.folder / "shared/link").symlink_to(engine.folder)
    assert (engine.run("true", config=config, effects=()).ending, engine.calls()) == ("declined", [])


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("setup", ["rootless", "userns", "selinux", "podman", "podman rootless selinux"])
def test_mounts_work_however_the_engine_is_set_up(engine, setup, shared):
    (engine.folder / "setup").write_text(setup)
    (engine.folder / "pulled").touch()
    target = Artifact("made", "report", uri=str(engine.folder / "out"))
    config = {"mount.a": "shared:/data"} if shared else {}
    report = engine.run("touch {artifact.made}", config=config, artifacts=[(target, "out")])
    assert (report.ending, (engine.folder / "out").exists()) == ("returned", True), report
    assert ("label=disable" in engine.flags()["security_opt"]) == (shared and "selinux" in setup)


@pytest.mark.parametrize("setup", ["", "podman"])
def test_the_engine_keeps_its_proxy_and_registry_variables_and_the_container_gets_none(
    engine, monkeypatch, setup
):
    (engine.folder / "setup").write_text(setup)
    needed = dict.fromkeys(("HTTPS_PROXY", "no_proxy", "AWS_PROFILE", "CLOUDSDK_CONFIG"), "the worker's")
    for name, value in {**needed, "CHORDAL_TOKEN": "the worker's"}.items():
        monkeypatch.setenv(name, value)
    report = engine.run("env", outputs={"stdout": "string"})
    pulled_with = json.loads((engine.folder / "pull.json").read_text())
    assert needed.items() <= pulled_with.items() and "CHORDAL_TOKEN" not in pulled_with
    assert "the worker's" not in outputs_of(report)["stdout"]


def test_an_engine_that_is_down_means_that_nothing_ran_and_is_asked_again(engine):
    (engine.folder / "setup").write_text("down")
    report = engine.run("true")
    assert report.ending == "declined" and "Cannot connect" in report.failure.message
    (engine.folder / "setup").write_text("")
    assert engine.run("true").ending == "returned"


def test_a_missing_image_or_engine_means_that_nothing_ran(engine):
    report = engine.run("true", config={"image": "missing:1"})
    assert report.ending == "declined" and "manifest unknown" in report.failure.message
    (engine.folder / "docker").unlink()
    assert engine.run("true").failure.code == "HX-4201"


def test_an_interrupted_container_is_removed_even_if_the_engine_refuses_at_first(engine):
    (engine.folder / "busy").touch()
    with interrupting(engine.bench.runner):
        report = engine.run(f"sh -c 'kill -USR1 {os.getpid()}; sleep 120'")
    assert report.ending == "interrupted"
    assert engine.calls()[-2:] == [["rm", "--force", engine.flags()["name"]]] * 2


def test_each_program_of_a_pipeline_has_a_container_and_the_files(engine, tmp_path):
    bench = engine.bench = Bench(container_engine=str(tmp_path / "docker"), store=str(tmp_path / "store"))
    (tmp_path / "a, b.txt").write_text("b\na\n")
    files = bench.runner.files.new_workspace()
    given = {
        "inputs": files.settle({"text": File(tmp_path / "a, b.txt").to_json()}),
        "outputs": {"made": "file"},
    }
    made = files.restore(outputs_of(engine.run("sort {text} | head -n 1 > {made}", **given)))["made"]
    assert (made.name, made.read_text(), engine.flags()["network"]) == ("a, b.txt", "a\n", "none")
    assert [call[-1] for call in engine.calls() if "sort" in call] == ["/chordal/in/0/a, b.txt"]
    assert engine.run(f"cat {{text}} > {tmp_path}/escaped", **given).ending == "declined"
    assert engine.run(f"ln -s {tmp_path}/setup {{made}}", **given).failure.code == "CH-4400"
    files.close()
