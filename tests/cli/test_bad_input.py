"""Arguments, folders and variables that are not what a command expects."""

import os

import pytest

from chordal import Refused
from support.cli import chordal
from support.shop import STEPS, one, saved

LATIN_1 = os.fsdecode(b"caf\xe9")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["status", LATIN_1], "argument 2, 'caf\\xe9', is not UTF-8"),
        (["cancel", "x", f"--reason={LATIN_1}"], "argument 3"),
        (["wait", "x", "--timeout", "nan"], "'--timeout': nan"),
        (["wait", "x", "--timeout", "-1"], "'--timeout': -1"),
        (["runs", "--namespace", ""], "namespace cannot be ''"),
        (["cancel", "x", "--by", ""], "'--by'"),
    ],
)
def test_a_bad_argument_is_named_before_anything_starts(home, arguments, named):
    result = chordal(*arguments, "--json", cwd=home, expect=2)
    assert named in result.json["errors"][0]["message"]
    assert "Traceback" not in result.err and not (home / ".chordal").exists()


def test_a_folder_and_variables_that_are_not_utf_8_give_no_traceback(home):
    try:
        (folder := home / LATIN_1).mkdir()
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    (folder / "mine.py").write_bytes(STEPS.read_bytes())
    document = saved(one("shop.divide"), folder).name
    assert "CHORDAL_HOME" in chordal("run", document, "--steps=mine", cwd=folder, expect=2).err
    environment = {"LOGNAME": LATIN_1, LATIN_1: LATIN_1, "CHORDAL_HOME": str(home / "home")}
    result = chordal("run", document, "--steps=mine", "-c1", "--json", cwd=folder, env=environment, expect=1)
    assert "nothing to share" in result.json["errors"][0]["message"]


def test_an_unknown_option_in_the_url_is_named(home):
    result = chordal("runs", "--url", f"unix://{home}/absent.sock?dbb=1", cwd=home, expect=2)
    assert "option after `?`" in result.err and "Traceback" not in result.err


@pytest.mark.parametrize("timeout", [float("nan"), "30", True])
def test_a_client_s_timeout_must_be_a_number(fleet, timeout):
    run = fleet.client.submit(one("shop.echo"))
    with pytest.raises(Refused, match="timeout is"):
        run.wait(timeout)
    with pytest.raises(Refused, match="timeout is"):
        fleet.client.replay(run.id, timeout=timeout)
