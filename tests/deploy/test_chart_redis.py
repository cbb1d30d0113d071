"""The chart's replicated Redis, run as processes. Each pod gets a loopback address and a folder."""

import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, suppress

import pytest
import redis

from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.replication import read_replication
from chordal_shared.settings import Settings
from support.chart import render
from support.servers import free_port, require, wait_until

HOSTS = ["127.0.0.11", "127.0.0.12", "127.0.0.13"]


class Pods(ExitStack):
    def __init__(self, folder):
        super().__init__()
        (pods,) = render({"redis": {"bundled": {"replicas": 3}}})["StatefulSet"]
        self.containers = pods["spec"]["template"]["spec"]["containers"]
        self.folder, self.running = folder, {}
        self.password, self.port, self.sentinel_port = (
            secrets.token_hex(4) + " $'\"#",
            free_port(),
            free_port(),
        )
        for name in ("server", "cli"):
            (folder / f"redis-{name}").symlink_to(require(f"valkey-{name}"))

    def start(self, number):
        (volume := self.folder / str(number)).mkdir(exist_ok=True)
        environment = {
            "PATH": f"{self.folder}:{os.defpath}",
            "REDISCLI_AUTH": self.password,
            "HOSTS": " ".join(HOSTS),
            "POD": f"prod-chordal-redis-{number}",
            "PORT": str(self.port),
            "SENTINEL_PORT": str(self.sentinel_port),
            "DOWN_AFTER_MS": "1000",
        }
        for container in self.containers:
            own = ["--bind", HOSTS[number], "--bind-source-addr", HOSTS[number]]
            command = [
                *container["command"],
                *container.get("args", []),
                *own,
                "--repl-diskless-sync-delay",
                "0",
            ]
            process = self.enter_context(subprocess.Popen(command, cwd=volume, env=environment))
            self.callback(process.kill)
            self.running.setdefault(number, []).append(process)

    def kill(self, number):
        for process in self.running.pop(number):
            process.kill()
            process.wait()

    def server(self, number, port=None):
        return redis.Redis(HOSTS[number], port or self.port, password=self.password, protocol=2, retry=None)

    def settled_primary(self):
        """The one that has both replicas, once every Sentinel knows them and the other Sentinels."""
        with suppress(redis.RedisError):
            views = [
                self.server(number, self.sentinel_port).sentinel_master("chordal") for number in range(3)
            ]
            if {(view["ip"], view["num-slaves"], view["num-other-sentinels"]) for view in views} == {
                (host := views[0]["ip"], 2, 2)
            }:
                info = self.server(HOSTS.index(host)).info("replication")
                states = [info.get(f"slave{number}", {}).get("state") for number in range(2)]
                return host if states == ["online"] * 2 else None
        return None


@pytest.mark.long
def test_the_data_survives_a_primary_that_comes_straight_back_with_an_empty_volume(tmp_path):
    with Pods(tmp_path) as pods:
        for number in range(3):
            pods.start(number)
        assert wait_until(pods.settled_primary, timeout=60) == HOSTS[0]
        sentinels = ",".join(f"{host}:{pods.sentinel_port}" for host in HOSTS)
        url = (
            f"sentinel://:{''.join(f'%{byte:02x}' for byte in pods.password.encode())}@{sentinels}/chordal/0"
        )
        ledger = Ledger.open(Settings(url=url))

        pods.kill(0)
        shutil.rmtree(tmp_path / "0")
        pods.start(0)
        promoted = wait_until(
            lambda: pods.settled_primary() not in (None, HOSTS[0]) and pods.settled_primary(), timeout=60
        )
        assert Ledger.open(Settings(url=url)).fleet_id == ledger.fleet_id

        for number in range(3):
            pods.kill(number)
        for number in range(3):
            pods.start(number)
        wait_until(pods.settled_primary, timeout=60)
        again = Ledger.open(Settings(url=url))
        assert again.fleet_id == ledger.fleet_id
        assert read_replication(again.connection).primary.host == promoted
