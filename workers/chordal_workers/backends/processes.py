"""Running a command under a supervisor, and collecting what it writes."""

import atexit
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
from functools import partial
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple

from chordal_shared.errors import EffectUnknown
from chordal_workers.adapters.errors import bad_input, nothing_done
from chordal_workers.attempt.context import AttemptContext
from chordal_workers.attempt.interruption import Interrupted
from chordal_workers.attempt.log_table import CapturedLog
from chordal_workers.backends.command_line import Pipelines, stages_of

COMMAND_FAILED = "CH-4210"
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
    stage: int = 0
    """Which of its programs the status is of, counting from 0."""


def worker_environment() -> dict[str, str]:
    """The worker's variables without Chordal's own, which may hold its secrets."""
    return {name: value for name, value in os.environ.items() if not name.upper().startswith("CHORDAL_")}


def run(
    ctx: AttemptContext,
    pipelines: Pipelines,
    env: Mapping[str, str],
    *,
    stdin: bytes | str = b"",
    cwd: str | None = None,
    keep_stdout: bool = True,
    ok: Sequence[int] = (0,),
) -> CommandResult:
    """Runs a command. Standard error goes to the attempt's log, as does standard output unless kept.

    `stdin` is the bytes to send, or the path of a file. `ok` has the statuses that are no failure.
    """
    stages = stages_of(pipelines)
    texts = [text for stage in stages for text in (*stage.argv, *(r.target for r in stage.redirections))]
    if any("\0" in text for text in (*texts, *env.values())):
        raise bad_input("an argument or variable holds a NUL character, which no command can be given")
    listed = [[vars(stage) for stage in pipeline] for pipeline in pipelines]
    job = {"pipelines": listed, "env": env, "cwd": os.path.join(os.getcwd(), cwd or ""), "ok": ok}
    stdout, errors = bytearray(), CapturedLog()

    def collect(data: bytes) -> None:
        if len(stdout) <= ctx.settings.max_value_bytes:
            stdout.extend(data)

    out = collect if keep_stdout else _as_text(sys.stdout.write)
    with _as_file(stdin) as source:
        answer = _supervise(ctx, job, source.fileno(), out, _as_text(sys.stderr.write, errors.write))
    if answer is None:
        raise EffectUnknown(
            f"the supervisor of {stages[0].argv[0]!r} was killed; the command may still be running"
        )
    if "error" in answer:
        message = f"{stages[answer['stage']].argv[0]!r} could not be started: {answer['error']}"
        error_class = _START_ERRORS.get(answer["errno"], "internal")
        if answer["stage"]:
            raise EffectUnknown(message, error_class=error_class, code=COMMAND_FAILED)
        raise nothing_done(message, error_class)
    return CommandResult(answer["status"], bytes(stdout), errors.text()[-_QUOTED:].strip(), answer["stage"])


def _as_file(stdin: bytes | str) -> IO[bytes]:
    if isinstance(stdin, str) or not stdin:
        return open(stdin or os.devnull, "rb")
    source = tempfile.TemporaryFile()  # noqa: SIM115
    source.write(stdin)
    source.seek(0)
    return source


class _Supervisor:
    """Starting one costs more than most commands do, so it is kept for the next."""

    idle: ClassVar[list["_Supervisor"]] = []

    def __init__(self) -> None:
        self.is_new = True
        self._control, far_end = socket.socketpair()
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-X", "utf8", _SUPERVISOR, str(far_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
            )

    def give(self, descriptors: list[int]) -> None:
        with suppress(ConnectionError):  # It has left, which its silence will show.
            socket.send_fds(self._control, [b"+"], descriptors)

    def dismiss(self, *, is_done: bool = True) -> None:
        """One that is not done goes on trying to end its command."""
        with self._control, suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
        if is_done:
            self._process.wait()

    @classmethod
    def dismiss_idle(cls) -> None:
        while cls.idle:
            cls.idle.pop().dismiss()


os.register_at_fork(after_in_child=_Supervisor.idle.clear)
atexit.register(_Supervisor.dismiss_idle)


def _supervise(
    ctx: AttemptContext, job: dict[str, Any], stdin: int, out: Sink, err: Sink
) -> dict[str, Any] | None:
    """The supervisor's answer, or None if it was killed."""
    while True:
        try:
            supervisor = _Supervisor.idle.pop()
        except IndexError:
            supervisor = _Supervisor()
        channel, far_end = socket.socketpair()
        (out_read, out_write), (err_read, err_write) = os.pipe(), os.pipe()
        pipes, answer, was_accepted = {out_read: out, err_read: err}, b"", False
        try:
            locks = [] if ctx.lock_fd is None else [ctx.lock_fd]
            try:
                supervisor.give([far_end.fileno(), stdin, out_write, err_write, *locks])
            finally:
                for descriptor in (far_end.detach(), out_write, err_write):
                    os.close(descriptor)
            with suppress(ConnectionError):
                channel.sendall(json.dumps(job).encode() + b"\n")
                was_accepted = bool(channel.recv(1))
            if was_accepted:
                with ctx.stopped_by(partial(channel.shutdown, socket.SHUT_WR)):
                    _pump(pipes, channel, None)
                if ctx.interrupted:
                    raise Interrupted
                answer = channel.recv(_CHUNK)
        finally:
            _stop(supervisor, pipes, channel, was_accepted=was_accepted, has_answered=bool(answer))
        if was_accepted or supervisor.is_new:
            supervisor.is_new = False
            return dict(json.loads(answer)) if answer else None


def _stop(
    supervisor: _Supervisor,
    pipes: dict[int, Sink],
    channel: socket.socket,
    *,
    was_accepted: bool,
    has_answered: bool,
) -> None:
    try:
        if has_answered:
            _Supervisor.idle.append(supervisor)
            return
        with suppress(OSError):
            channel.shutdown(socket.SHUT_WR)
            if not was_accepted:  # Or its acceptance could be taken for its answer.
                channel.recv(1)
        supervisor.dismiss(is_done=_pump(pipes, channel, _STOPPING_PATIENCE))
    finally:
        for descriptor in (channel.detach(), *pipes):
            os.close(descriptor)


def _pump(pipes: dict[int, Sink], channel: socket.socket, patience: float | None) -> bool:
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
