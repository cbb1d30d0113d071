"""Real servers for tests, each on its own port and data."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from http.server import ThreadingHTTPServer
from pathlib import Path
from socketserver import ThreadingTCPServer

import pytest
import redis

ROOT = Path(__file__).resolve().parents[2]


def require(program):
    """The program's path. Without it the test is skipped, or fails under CI=true."""
    folders = [Path(sys.executable).parent, os.environ.get("PATH", ""), ROOT / ".tools" / "bin"]
    folders += ["/usr/sbin", *Path("/usr/lib/postgresql").glob("*/bin")]  # Debian keeps servers off PATH.
    return shutil.which(program, path=os.pathsep.join(map(str, folders))) or unavailable(
        f"{program} is not on PATH or in .tools/bin"
    )


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def reference_folder(name):
    """A folder of fixtures that other projects publish, and that this one does not carry."""
    folder = ROOT.parent / "shared" / name
    return folder if folder.is_dir() else unavailable(f"{folder} is missing")


def free_port():
    """A free loopback port. It is below the range of outgoing connections, so none of those can take it."""
    while True:
        port = 10_000 + int.from_bytes(os.urandom(4)) % 22_000
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


def wait_until(condition, what="the condition", timeout=30):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.01)
    return value


class InThread:
    """Mixed into a `socketserver` server, it serves from a thread for as long as its `with` lasts."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class HttpServer(InThread, ThreadingHTTPServer):
    pass


class TcpServer(InThread, ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128


class RedisServer:
    """A durable redis-server. Use it in a `with`, or call `start` and `stop`.

    Keywords change its configuration: `RedisServer(maxmemory_policy="allkeys-lru")`.
    """

    program = ("redis-server",)

    def __init__(self, folder=None, **config):
        self._owns_folder = folder is None
        self.folder = Path(folder or tempfile.mkdtemp(prefix="chordal-redis-"))
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.process = None
        self.config = {
            "bind": "127.0.0.1",
            "port": self.port,
            "appendonly": "yes",
            "appendfsync": "always",
            "maxmemory_policy": "noeviction",
            "save": "",
            "logfile": "redis.log",
            **config,
        }

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def client(self, **options):
        return redis.Redis.from_url(self.url, password=self.config.get("requirepass"), **options)

    def start(self):
        """Start, or start again on the same port and data. Does nothing if it is running."""
        if self.process and self.process.poll() is None:
            return self
        self.folder.mkdir(parents=True, exist_ok=True)
        command = [require(self.program[0]), *self.program[1:]]
        for name, value in self.config.items():
            command += [f"--{name.replace('_', '-')}", str(value)]
        self.process = subprocess.Popen(command, cwd=self.folder, stdin=subprocess.DEVNULL)
        try:
            wait_until(self._answers, "redis-server to answer")
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self):
        """SIGKILL the server and keep its data."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def stop(self):
        """End the server, and remove its data unless the folder was given."""
        self.kill()
        if self._owns_folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _answers(self):
        if self.process.poll() is not None:
            log = self.folder / "redis.log"
            raise RuntimeError(f"redis-server ended: {log.read_text() if log.exists() else 'see stderr'}")
        try:
            with self.client() as client:
                return client.ping()
        except redis.ConnectionError:
            return False
