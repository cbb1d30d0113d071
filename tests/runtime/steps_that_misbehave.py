"""Steps that start processes, print in every way, leak, and die."""

import asyncio
import contextlib
import ctypes
import logging
import multiprocessing
import os
import pty
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from chordal import step

logging.basicConfig(level=logging.INFO, format="basic %(message)s")
own = logging.getLogger("own")
own.addHandler(logging.StreamHandler(sys.stdout))
own.propagate = False
leaked = []


def square(number):
    print("squaring", number)
    return number * number


def wait_for(path):
    while not Path(path).exists():
        time.sleep(0.01)


@step("pools")
def pools():
    with multiprocessing.Pool(2) as pool, ProcessPoolExecutor(2) as executor:
        found = [*pool.map(square, [1, 2]), *executor.map(square, [3])]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return {"v": [*found, pool.apply(abs, [-16])]}


@step("talk")
def talk(ctx, path):
    """Writes in every way, holds the GIL until the file is there, and dies the first time."""
    if ctx.attempt > 1:
        print("second attempt")
        return
    secret = ctx.resource("bank").credential
    print("print", secret)
    logging.info("root")
    own.warning("own handler")
    subprocess.run(f"echo child {secret}; echo reopened > /dev/stderr", shell=True)
    os.system("echo system")
    library = ctypes.PyDLL(None)
    library.printf(b"printf %s\n", secret.encode())
    print(secret[:-3], end="")
    library.system(f"until test -e '{path}'; do sleep 0.02; done".encode())
    print(secret[-3:], "last words")
    os.kill(os.getpid(), signal.SIGKILL)


@step("chatter")
async def chatter(word):
    print(word, "print")
    await asyncio.to_thread(own.warning, f"{word} thread")
    await (await asyncio.create_subprocess_shell(f"sleep 0.1; echo {word} child")).wait()


@step("leave")
def leave(path):
    subprocess.Popen(f"until test -e '{path}'; do sleep 0.02; done; echo late; rm '{path}'", shell=True)


@step("listen")
def listen(path):
    Path(path).touch()
    while Path(path).exists():
        time.sleep(0.01)
    print("own words")


@step("breed")
def breed(ctx, path, die):
    if ctx.attempt > 1:
        return
    subprocess.run(f"env -i setsid sleep 600 >/dev/null 2>&1 & echo $! > '{path}.new'", shell=True)
    child = multiprocessing.Process(target=time.sleep, args=[600])
    child.start()
    copy = ctx.artifact("data").path
    Path(path).write_text(f"{Path(f'{path}.new').read_text().strip()} {child.pid} {copy}")
    if die:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)


@step("fork_and_leave", idempotent=False)
def fork_and_leave():
    if (child := os.fork()) == 0:
        time.sleep(600)
    return {"v": child}


@step("redirect")
def redirect(path):
    with open(path, "w") as file, contextlib.redirect_stdout(file):
        subprocess.run(["echo", "filed"], stdout=sys.stdout)
    child, terminal = pty.fork()
    if child == 0:
        os.execvp("printf", ["printf", "typed"])
    return {"v": [Path(path).read_text(), os.read(terminal, 100).decode()]}


@step("leak")
def leak(megabytes):
    leaked.append(b"x" * (megabytes << 20))
    return {"v": os.getpid()}
