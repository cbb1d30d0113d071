"""The Compose file's own commands, environments and health checks, run as processes.

Only what an engine would supply is put in: a folder for each volume, a loopback port for each container's
port, and loopback in place of a service's name and of "every address".
"""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from runpy import run_path

import httpx
import pytest

from support.servers import ROOT, free_port, require, wait_until


class Project(ExitStack):
    def __init__(self, folder, dot_env, worker_env):
        super().__init__()
        self.folder, self.ports = folder, {"redis": free_port(), "flower": free_port()}
        shutil.copy(ROOT / "docker-compose.yml", folder)
        shutil.copytree(ROOT / "examples", folder / "app/examples")
        for name, values in ((".env", dot_env), ("worker.env", worker_env)):
            (folder / name).write_text("".join(f"{key}='{value}'\n" for key, value in values.items()))
        command = [require("docker-compose"), "config", "--format=json"]
        resolved = subprocess.check_output(command, cwd=folder, env={"HOME": str(folder)})
        self.services = json.loads(resolved)["services"]
        self._stand_ins = {
            "redis:6379": f"127.0.0.1:{self.ports['redis']}",
            "5555": str(self.ports["flower"]),
            "0.0.0.0": "127.0.0.1",
        }
        mounted = (volume for service in self.services.values() for volume in service["volumes"])
        for volume in (volume for volume in mounted if "source" in volume):
            (folder / volume["source"]).mkdir(exist_ok=True)
            self._stand_ins[volume["target"]] = str(folder / volume["source"])

    def up(self, service):
        command = self.services[service]["command"]
        if service == "redis":
            command = [*command, "--bind", "127.0.0.1", "--port", str(self.ports["redis"])]
        with (self.folder / f"{service}.log").open("a") as log:
            options = self._as_in(service, command)
            process = subprocess.Popen(**options, stdout=log, stderr=log, start_new_session=True)
        self.callback(kill, process)
        return process

    def exec(self, service, *command):
        return subprocess.run(**self._as_in(service, command), capture_output=True, text=True, timeout=120)

    def wait_until_healthy(self, service):
        kind, *check = self.services[service]["healthcheck"]["test"]
        if kind == "CMD-SHELL":
            check = ["sh", "-c", check[0].replace("redis-cli", f"redis-cli -p {self.ports['redis']}")]
        wait_until(lambda: self.exec(service, *check).returncode == 0, f"{service} to be healthy", timeout=90)

    def logs(self):
        return "\n".join(log.read_text() for log in self.folder.glob("*.log"))

    def _as_in(self, service, command):
        programs = Path(sys.executable).parent, Path(require("redis-server")).parent, os.defpath
        environment = {
            name: self._local(text) for name, text in self.services[service]["environment"].items()
        }
        return {
            "args": [self._local(word) for word in command],
            "env": {"PATH": os.pathsep.join(map(str, programs)), "HOME": str(self.folder), **environment},
            "cwd": self.folder / ("redis" if service == "redis" else "app"),
            "stdin": subprocess.DEVNULL,
        }

    def _local(self, text):
        found = next((theirs for theirs in self._stand_ins if theirs in text), None)
        return text.replace(found, self._stand_ins[found]) if found else text


def kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@pytest.fixture
def bank():
    with run_path(str(ROOT / "examples/payouts/bank.py"))["Bank"](stall_after=40, stalls=4) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.long
def test_the_payouts_example_survives_a_killed_worker_on_compose_s_own_commands(tmp_path, bank):
    password, login = (secrets.token_hex(8).replace("5", "e") for _ in range(2))
    dot_env = {"REDIS_PASSWORD": password, "CHORDAL_FLOWER_AUTH": f"admin:{login}"}
    with Project(tmp_path, dot_env, {"BANK_URL": bank.url}) as project:
        project.callback(lambda: print(project.logs()))
        project.up("redis")
        project.wait_until_healthy("redis")
        assert project.exec("worker", "chordal", "health").returncode == 1
        reconciler = project.up("reconciler")
        project.up("flower")
        project.wait_until_healthy("reconciler")
        doomed = project.up("worker")
        flow = "examples/payouts/payouts.py:payouts", "--input", "day=2027-01-02", "--id", "payouts"
        submitted = project.exec("worker", "chordal", "run", *flow, "--detach")
        assert submitted.returncode == 0, submitted.stderr

        assert bank.stalled.wait(90)
        kill(doomed)
        workers = [project.up("worker") for _ in range(2)]
        ended = project.exec("worker", "chordal", "wait", "payouts", "--json")
        assert (ended.returncode, json.loads(ended.stdout)["outputs"]) == (0, {"result": 200})
        assert Counter(Counter(payment["to"] for payment in bank.payments).values()) == {1: 200}
        verified = project.exec("reconciler", "chordal", "verify", "payouts")
        assert verified.returncode == 0, verified.stdout + verified.stderr

        for service in ("worker", "flower"):
            project.wait_until_healthy(service)
        with httpx.Client(base_url=f"http://127.0.0.1:{project.ports['flower']}", trust_env=False) as flower:
            assert flower.get("/api/v1/runs/payouts").status_code == 401
            assert flower.get("/api/v1/runs/payouts", auth=("admin", login)).json()["outcome"] == "succeeded"
        for process in (*workers, reconciler):
            process.terminate()
            assert process.wait(30) == 0
        assert project.exec("worker", "chordal", "health").returncode == 1
        assert password not in project.logs()
