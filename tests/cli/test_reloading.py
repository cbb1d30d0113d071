import signal

import pytest

from chordal import Client, Workflow
from chordal_shared.settings import Settings
from support.cli import started
from support.servers import wait_until

STEPS = """
import pathlib, time
from chordal import step

@step("greet", idempotent=False)
def greet(slow=False):
    with open("journal", "a") as journal:
        journal.write("VERSION")
    while slow and not pathlib.Path("go").exists():
        time.sleep(0.02)
    return {"version": "VERSION"}
"""


def greeting(slow):
    flow = Workflow("greeting")
    greet = flow.task("greet", "greet", inputs={"slow": slow}, outputs=["version"])
    flow.sink("end", inputs={"version": greet["version"]})
    return flow


@pytest.mark.long
def test_an_edit_is_picked_up_and_a_running_step_finishes_once(tmp_path):
    steps, log = tmp_path / "steps.py", tmp_path / "log"
    steps.write_text(STEPS.replace("VERSION", "1"))

    def edit(text, answer):
        seen = log.read_text().count(answer)
        steps.write_text(text)
        wait_until(lambda: log.read_text().count(answer) > seen)

    arguments = ("up", "--reload", "--steps", "steps", "-c", 1, "--no-flower")
    with log.open("w") as errors, started(*arguments, cwd=tmp_path, stderr=errors) as up:
        assert "Chordal is up" in up.stdout.readline()
        with Client(settings=Settings(home=str(tmp_path / ".chordal"))) as client:
            slow = client.submit(greeting(slow=True))
            wait_until((tmp_path / "journal").exists)

            edit("def broken(:", "The worker has stopped")
            edit(STEPS.replace("VERSION", "2"), "is restarting")
            assert client.submit(greeting(slow=False)).wait(60).outputs == {"version": "2"}

            (tmp_path / "go").touch()
            assert slow.wait(60).outputs == {"version": "1"}
        up.send_signal(signal.SIGINT)
        assert up.wait(60) == 0
    assert (tmp_path / "journal").read_text() == "12"
