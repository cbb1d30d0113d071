"""Running a command under a supervisor, and collecting what it writes."""

import codecs
import errno
import json
import os
import selectors
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from chordal_shared.errors import EffectUnknown
from chordal_workers.adapters.errors import bad_input, nothing_done
from chordal_workers.attempt.context import AttemptContext
from chordal_workers.attempt.interruption import Interrupted
from chordal_workers.attempt.log_table import CapturedLog

_SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))
_STOPPING_PATIENCE = 30.0
_CHUNK = 1 << 16
_QUOTED = 500
_START_ERRORS = {errno.ENOENT: "not_found", errno.EACCES: "unauthorized"}

Sink = Callable[[bytes], None]


class CommandResult(NamedTuple):
    status: int
    """Negative if a signal ended the command."""
    stdout: bytes
    """At most one chunk past the limit on a value."""
    last_errors: str
    """The end of its standard error."""


def worker_environment() -> dict[str, str]:
    """The worker's variables without Chordal's own, which may hold its secrets."""
    return {name: value for name, value in os.environ.items() if not name.upper().startswith("CHORDAL_")}


def run(
    ctx: AttemptContext,
    argv: Sequence[str],
    env: Mapping[str, str],
    *,
    stdin: bytes = b"",
    cwd: str | None = None,
    keep_stdout: bool = True,
    remove: Sequence[str] = (),
) -> CommandResult:
    """Runs a command. Standard error goes to the attempt's log, as does standard output unless kept."""
    if any("\0" in text for text in (*argv, *env.values())):
        raise bad_input("an argument or variable holds a NUL character, which no command can be given")
    keep = [] if ctx.lock_fd is None else [ctx.lock_fd]
    job = {"argv": argv, "env": env, "cwd": cwd, "keep": keep, "remove": remove}
    stdout, errors = bytearray(), CapturedLog()

    def collect(data: bytes) -> None:
        if len(stdout) <= ctx.settings.max_value_bytes:
            stdout.extend(data)

    out = collect if keep_stdout else _as_text(sys.stdout.write)
    answer = _supervise(ctx, job, stdin, out, _as_text(sys.stderr.write, errors.write))
    if "error" in answer:
        error_class = _START_ERRORS.get(answer["errno"], "internal")
        raise nothing_done(f"{argv[0]!r} could not be started: {answer['error']}", error_class)
    return CommandResult(answer["status"], bytes(stdout), errors.text()[-_QUOTED:].strip())


def _supervise(
    ctx: AttemptContext, job: dict[str, Any], stdin: bytes, out: Sink, err: Sink
) -> dict[str, Any]:
    channel, far_end = socket.socketpair()
    with channel, far_end, tempfile.TemporaryFile() as source:
        source.write(stdin)
        source.seek(0)
        supervisor = subprocess.Popen(
            [sys.executable, "-I", "-S", "-X", "utf8", _SUPERVISOR, str(far_end.fileno())],
            stdin=source,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[far_end.fileno(), *job["keep"]],
            start_new_session=True,
        )
        far_end.close()
        pipes = {supervisor.stdout: out, supervisor.stderr: err}
        try:
            channel.sendall(json.dumps(job).encode() + b"\n")
            with ctx.stopped_by(lambda: channel.shutdown(socket.SHUT_WR)):
                _pump(pipes, channel, None)
            if ctx.interrupted:
                raise Interrupted
            answer = channel.recv(_CHUNK)
        finally:
            _stop(supervisor, pipes, channel)
    if not answer:
        raise EffectUnknown(
            f"the supervisor of {job['argv'][0]!r} was killed; the command may still be running"
        )
    return dict(json.loads(answer))


def _stop(supervisor: subprocess.Popen[bytes], pipes: dict[Any, Sink], channel: socket.socket) -> None:
    with suppress(OSError):
        channel.shutdown(socket.SHUT_WR)
    try:
        if _pump(pipes, channel, _STOPPING_PATIENCE):
            supervisor.wait()
    finally:
        for pipe in pipes:
            pipe.close()


def _pump(pipes: dict[Any, Sink], channel: socket.socket, patience: float | None) -> bool:
    """Pass output on until the supervisor has answered and the pipes are empty. False if it fell silent."""
    with selectors.DefaultSelector() as selector:
        selector.register(channel, selectors.EVENT_READ)
        for pipe, sink in pipes.items():
            selector.register(pipe, selectors.EVENT_READ, sink)
        answered = False
        while ready := selector.select(0 if answered else patience):
            for key, _ in ready:
                if key.data is not None and (data := os.read(key.fd, _CHUNK)):
                    key.data(data)
                else:
                    answered = answered or key.data is None
                    selector.unregister(key.fileobj)
    return answered


def _as_text(*writers: Callable[[str], object]) -> Sink:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(data: bytes) -> None:
        text = decoder.decode(data)
        for writer in writers:
            writer(text)

    return write
