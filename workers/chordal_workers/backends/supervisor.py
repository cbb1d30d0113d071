"""Stands between a worker and a command, so that the command ends even if the worker is killed outright.

It runs as a script in a session of its own and imports only the standard library. For each command it is
sent a socket, the standard streams and any locks. It reads one line of JSON from that socket, starts the
programs, and stops them when the socket closes. It holds the locks until every process is gone, and only
then answers with how the command ended. It serves one command at a time, and leaves when it has been idle.
"""

import errno
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from typing import Any

_IDLE_SECONDS = 3.0
_GRACE = 1.0
_SET_CHILD_SUBREAPER = 36
_MOST_DESCRIPTORS = 16
_READER_LEFT = (-signal.SIGPIPE, 128 + signal.SIGPIPE)

Process = subprocess.Popen[bytes]


def main(descriptor: int) -> None:
    for inherited in map(int, os.listdir("/dev/fd")):
        if inherited > 2 and inherited != descriptor:
            with suppress(OSError):
                os.close(inherited)
    control, signals = socket.socket(fileno=descriptor), _signals_as_a_pipe()
    _adopt_orphans()
    while _is_ready(descriptor, signals, _IDLE_SECONDS):
        if not (given := socket.recv_fds(control, 1, _MOST_DESCRIPTORS)[1]):
            return
        channel, *others = given
        with open(channel, "rb") as lines:
            job = json.loads(lines.readline())
            os.write(channel, b"+")  # Without this, the worker knows that nothing has been started.
            answer = _Job(job, others, channel, signals).run()
            for other in others:
                os.close(other)
            os.write(channel, json.dumps(answer).encode())


class _Job:
    def __init__(self, job: dict[str, Any], given: list[int], channel: int, signals: int) -> None:
        self._job, self._streams, self._locks = job, given[:3], given[3:]
        self._channel, self._signals = channel, signals
        self._started: list[tuple[Process, list[str]]] = []

    def run(self) -> dict[str, object]:
        """The answer names the stage that failed last, by its number, or else the last of all."""
        answer: dict[str, Any] = {}
        try:
            for pipeline in self._job["pipelines"]:
                if self._started and select.select([self._channel], [], [], 0)[0]:
                    raise InterruptedError(errno.EINTR, "the command was told to stop")
                processes = self._start(pipeline)
                self._wait(processes)
                last = len(processes) - 1
                failed = [
                    index
                    for index, process in enumerate(processes)
                    if process.returncode not in (*self._job["ok"], *(_READER_LEFT if index < last else ()))
                ]
                answer["stage"] = len(self._started) - len(processes) + max(failed, default=last)
                if failed:
                    break
        except OSError as error:
            reason = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
            answer = {"stage": len(self._started), "error": reason, "errno": error.errno}
        _end_everything([process for process, _ in self._started])
        for process, remove in self._started:
            if remove and process.returncode != 0:
                _remove_container(remove, self._job["env"])
        if "error" not in answer:
            answer["status"] = self._started[answer["stage"]][0].returncode
        return answer

    def _start(self, pipeline: list[dict[str, Any]]) -> list[Process]:
        job, source = self._job, self._streams[0]
        with ExitStack() as opened:
            for stage in pipeline:
                streams = [source, *self._streams[1:]]
                if stage is not pipeline[-1]:
                    source, streams[1] = os.pipe()
                    opened.callback(os.close, source)
                    opened.callback(os.close, streams[1])
                for descriptor, mode, target in stage["redirections"]:
                    if mode == "join":
                        streams[descriptor] = streams[int(target)]
                    else:
                        path = os.path.join(job["cwd"], target)
                        streams[descriptor] = opened.enter_context(open(path, mode, buffering=0)).fileno()
                process = subprocess.Popen(
                    stage["argv"], stdin=streams[0], stdout=streams[1], stderr=streams[2],
                    env=job["env"], cwd=job["cwd"], pass_fds=self._locks, process_group=0,
                )  # fmt: skip
                self._started.append((process, stage["remove"]))
        return [process for process, _ in self._started[-len(pipeline) :]]

    def _wait(self, processes: list[Process]) -> None:
        """Returns early if it is told to stop."""
        while None in [process.poll() for process in processes]:
            if self._channel in select.select([self._channel, self._signals], [], [])[0]:
                return
            if _was_told_to_stop(self._signals):
                return


def _is_ready(descriptor: int, signals: int, seconds: float) -> bool:
    while (ready := select.select([descriptor, signals], [], [], seconds)[0]) == [signals]:
        if _was_told_to_stop(signals):
            return False
    return bool(ready)


def _was_told_to_stop(signals: int) -> bool:
    return bool(set(os.read(signals, 512)) - {signal.SIGCHLD})


def _signals_as_a_pipe() -> int:
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return reader


def _adopt_orphans() -> None:
    """On Linux even a process that leaves the command's group stays our descendant."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _end_everything(processes: list[Process]) -> None:
    running, deadline = (
        [process for process in processes if process.poll() is None],
        time.monotonic() + _GRACE,
    )
    for process in running:
        _signal_group(process.pid, signal.SIGTERM)
    for process in running:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
    for process in processes:
        _signal_group(process.pid, signal.SIGKILL)
        process.kill()
        process.wait()
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                _kill_children()
                time.sleep(0.005)


def _signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def _kill_children() -> None:
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                os.kill(int(name), signal.SIGKILL)


def _remove_container(argv: list[str], env: dict[str, str]) -> None:
    """A container outlives the client that started it, so keep asking until the engine says it is gone."""
    pause = 0.1
    while True:
        removal = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True)
        if removal.returncode == 0 or b"no such container" in removal.stderr.lower():
            return
        time.sleep(pause)
        pause = min(pause * 2, 30)


if __name__ == "__main__":
    with suppress(ConnectionError, json.JSONDecodeError):  # The worker has gone.
        main(int(sys.argv[1]))
