import json
import re
import shutil
import subprocess

import pytest

from chordal_shared.settings import load_settings
from support.servers import ROOT, require

DOT_ENV = "REDIS_PASSWORD='p/w@ 1'\nCHORDAL_FLOWER_AUTH=admin:other\n"


@pytest.fixture
def config(tmp_path):
    def resolve(dot_env):
        shutil.copy(ROOT / "docker-compose.yml", tmp_path)
        (tmp_path / ".env").write_text(dot_env)
        (tmp_path / "worker.env").write_text("BANK_KEY=value\n")
        command = [require("docker-compose"), "config", "--format=json"]
        return subprocess.run(
            command, cwd=tmp_path, env={"HOME": str(tmp_path)}, capture_output=True, text=True
        )

    return resolve


@pytest.fixture
def services(config):
    process = config(DOT_ENV)
    assert (process.returncode, process.stderr) == (0, "")
    return json.loads(process.stdout)["services"]


@pytest.mark.parametrize("line", DOT_ENV.splitlines())
def test_there_is_no_default_password(config, line):
    process = config(DOT_ENV.replace(line, ""))
    assert process.returncode != 0
    assert line.partition("=")[0] in process.stderr


def test_every_service_is_checked_confined_and_published_on_loopback_only(services):
    assert set(services) == {"redis", "worker", "reconciler", "flower"}
    for service in services.values():
        assert service["healthcheck"]["test"]
        assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"])
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}


def test_workers_can_be_scaled_and_alone_get_the_steps_secrets(services):
    assert not {"ports", "container_name"} & set(services["worker"])
    assert [name for name, service in services.items() if "BANK_KEY" in service["environment"]] == ["worker"]


def test_the_environment_names_the_password_and_the_volumes(services, monkeypatch):
    for name, value in services["worker"]["environment"].items():
        monkeypatch.setenv(name, value)
    settings = load_settings()
    assert settings.url == "redis://:p%2Fw%40%201@redis:6379/0"
    on_disk = {each["target"] for each in services["worker"]["volumes"] if each["type"] == "volume"}
    assert on_disk == {settings.store, settings.witness, "/data", "/tmp"}
    assert "--requirepass p/w@ 1 --appendonly yes --appendfsync always" in " ".join(
        services["redis"]["command"]
    )


def test_the_image_is_not_root_and_copies_only_what_its_context_holds():
    dockerfile = (ROOT / "Dockerfile").read_text()
    copies = re.findall(r"^COPY (?!--from)(?:--\S+ )*(.+) \S+$", dockerfile, re.MULTILINE)
    context = re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert sorted(" ".join(copies).split()) == sorted(context)
    assert [name for name in context if not (ROOT / name).exists()] == []
    assert re.findall(r"^USER (.+)$", dockerfile, re.MULTILINE) == ["10001:10001"]


def test_the_default_steps_are_in_the_image(services):
    command = services["worker"]["command"]
    assert (ROOT / command[command.index("--steps") + 1]).is_file()


def test_any_setting_in_dot_env_reaches_every_service_and_the_login_only_flower(config):
    more = {"CHORDAL_OTLP_ENDPOINT": "http://collector:4318", "CHORDAL_ALLOW": "chordal.*", "AWS_REGION": "x"}
    lines = "".join(f"{name}={value}\n" for name, value in more.items())
    services = json.loads(config(DOT_ENV + lines + "STORE_URL=s3://b/c\n").stdout)["services"]
    for name in ("worker", "reconciler", "flower"):
        environment = services[name]["environment"]
        assert (more | {"CHORDAL_STORE": "s3://b/c", "REDIS_PASSWORD": ""}).items() <= environment.items()
        assert bool(environment["CHORDAL_FLOWER_AUTH"]) == (name == "flower")


def test_the_roles_reach_flower_and_the_oauth_secret_nothing_else(config):
    services = json.loads(
        config(DOT_ENV + "CHORDAL_FLOWER_ROLES=admin:admin\nFLOWER_OAUTH2_SECRET=hush\n").stdout
    )["services"]
    assert services["flower"]["environment"]["CHORDAL_FLOWER_ROLES"] == "admin:admin"
    assert [name for name, service in services.items() if "hush" in str(service)] == ["flower"]
