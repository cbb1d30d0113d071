"""`chordal flower` as a process on a port of its own."""

import re
import subprocess
from contextlib import contextmanager

import httpx

from support.cli import started


class Flower:
    def __init__(self, process, link, http):
        self.process, self.link, self.http = process, link, http
        self.url, self.port = str(http.base_url).rstrip("/"), http.base_url.port

    def get(self, path, **params):
        reply = self.http.get(path, params=params)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def post(self, path, expect=200, **body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == expect, reply.text
        return reply.json()


@contextmanager
def flower(*arguments, login=None, env=None, **options):
    """Its `http` client has the login, which is a user and a password, or else the token."""
    env = {"CHORDAL_FLOWER_AUTH": ":".join(login) if login else "", **(env or {})}
    options.setdefault("stderr", None)
    with started("flower", "--port=0", *arguments, env=env, stdin=subprocess.DEVNULL, **options) as process:
        line = process.stdout.readline()
        link = re.search(r"(http://[^/]+)/[^?\s]*(?:\?token=(\S+))?", line)
        assert link, f"flower printed {line!r}"
        headers = {"Authorization": f"Bearer {link[2]}"} if link[2] else {}
        with httpx.Client(base_url=link[1], auth=login, headers=headers, timeout=60, trust_env=False) as http:
            yield Flower(process, link[0], http)
        process.terminate()
        assert process.wait(30) == 0
