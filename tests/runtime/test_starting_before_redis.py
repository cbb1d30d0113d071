import signal
import subprocess

import pytest

from support.cli import chordal, started
from support.servers import RedisServer


def line_with(process, text):
    return next(line for line in process.stdout if text in line)


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "ready"),
    [("worker -c 1", "is ready"), ("reconciler", "is ready"), ("flower --port=0", "Flower is at")],
)
def test_a_service_waits_for_redis_and_can_be_stopped_meanwhile(tmp_path, command, ready):
    server = RedisServer(tmp_path / "redis")
    words, options = [*command.split(), "--url", server.url], {"cwd": tmp_path, "stderr": subprocess.STDOUT}
    with started(*words, **options) as stopped, started(*words, **options) as patient:
        for process in (stopped, patient):
            line_with(process, "waiting for Redis")
        stopped.send_signal(signal.SIGTERM)
        assert stopped.wait(30) == 0
        with server:
            line_with(patient, ready)
            patient.terminate()
            assert patient.wait(30) == 0


def test_it_does_not_wait_for_what_only_an_operator_can_put_right(tmp_path):
    with RedisServer(requirepass="right") as server:
        tls = f"{server.url.replace('redis:', 'rediss:')}?ssl_ca_certs={tmp_path / 'missing.pem'}"
        for url, reason in ((server.url, "refused the password"), (tls, "No such file")):
            assert reason in chordal("reconciler", "--url", url, cwd=tmp_path, expect=2).err
