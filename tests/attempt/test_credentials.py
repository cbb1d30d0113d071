import base64
import json
import logging
import os
import random
import subprocess
import sys
import textwrap
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
from pydantic import TypeAdapter

from chordal_shared.errors import StepError
from chordal_shared.model.logs import LOG_LIMIT
from chordal_shared.model.plan import Resource
from chordal_shared.steps.definition import step
from chordal_shared.steps.verdicts import Conflicting
from chordal_workers.attempt.log_table import CapturedLog
from chordal_workers.attempt.redaction import SECRETS
from support.performing import Bench, outputs_of, perform

SECRET = 'correct/horse+battery "staple" é?'
ENCODINGS = {
    "plain": str,
    "repr": repr,
    "bytes": lambda text: repr(text.encode()),
    "json": json.dumps,
    "path": quote,
    "query": quote_plus,
    "hex": lambda text: text.encode().hex(),
    "base64": lambda text: base64.b64encode(text.encode()).decode(),
    "basic-1": lambda text: base64.b64encode(f"bob:{text}".encode()).decode(),
    "basic-2": lambda text: base64.urlsafe_b64encode(f"anna:{text}!".encode()).decode(),
}
every_encoding = pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)


@pytest.fixture(autouse=True)
def bank_key(monkeypatch):
    monkeypatch.setenv("BANK_KEY", SECRET)


def bank(ref="BANK_KEY", store=None):
    return [Resource("bank", "service", credential_ref=ref, credential_store=store)]


def using(function, **options):
    return perform(
        step("work")(lambda ctx: function(ctx, ctx.resource("bank").credential)),
        **{"resources": bank(), **options},
    )


def resolved(ref, store, **settings):
    seen = []
    report = using(lambda _, secret: seen.append(secret), resources=bank(ref, store), settings=settings)
    if seen:
        return seen[0]
    assert (report.ending, report.failure.code) == ("declined", "HX-4102")
    assert repr(ref) in report.failure.message
    return None


def test_credentials_come_from_the_environment_and_from_mounted_files(tmp_path):
    (tmp_path / "..data").mkdir()
    (tmp_path / "..data/key").write_bytes(b"\xef\xbb\xbffrom a file\r\n")
    (tmp_path / "key").symlink_to("..data/key")
    assert resolved("BANK_KEY", None) == resolved("BANK_KEY", "env") == SECRET
    assert resolved("key", "kubernetes", secrets_dir=str(tmp_path)) == "from a file"
    assert resolved("NO_SUCH_KEY", None) is resolved("BANK_KEY", "vault") is None


def test_a_reference_cannot_leave_the_secrets_folder(tmp_path):
    folder, outside = tmp_path / "secrets", tmp_path / "secrets-other"
    folder.mkdir()
    outside.write_text("not for workflows")
    (folder / "link").symlink_to(outside)
    for ref in ("../secrets-other", str(outside), "link", "."):
        assert resolved(ref, "file", secrets_dir=str(folder)) is None


def test_chordals_own_settings_and_empty_values_never_resolve(monkeypatch):
    url = "unix:///never-opened.sock"
    for name, value in {"CHORDAL_WEBHOOK": "x", "chordal_url": "x", "ALIAS": url, "EMPTY": ""}.items():
        monkeypatch.setenv(name, value)
        assert resolved(name, "env", url=url) is None


def test_a_store_can_be_a_plug_in_or_mapped_by_the_policy(tmp_path, monkeypatch):
    (tmp_path / "safe-1.dist-info").mkdir()
    (tmp_path / "safe-1.dist-info/METADATA").write_text("Name: safe\nVersion: 1\n")
    (tmp_path / "safe-1.dist-info/entry_points.txt").write_text(
        "[chordal.secret_stores]\nsafe = safe_store:read\n"
    )
    (tmp_path / "safe_store.py").write_text("read = {'door': 'from the safe'}.__getitem__")
    (tmp_path / "policy.toml").write_text("secret_stores = {vault = 'env'}")
    monkeypatch.syspath_prepend(tmp_path)
    assert (resolved("door", "safe"), resolved("window", "safe")) == ("from the safe", None)
    assert resolved("BANK_KEY", "vault", policy=str(tmp_path / "policy.toml")) == SECRET


@every_encoding
def test_a_credential_is_masked_wherever_the_step_puts_it(encode):
    def leak(ctx, secret):
        text = encode(secret)
        for character in text:
            print(character, end="")
        ctx.log.error("sent %s", text)
        ctx.note(**{text: [text]})
        try:
            raise ConnectionError(f"https://bank.invalid/?key={text}")
        except ConnectionError as error:
            error.add_note(text)
            raise StepError(text) from error

    report = using(leak)
    stored = f"{report.log} {report.failure.message} {report.failure.traceback} {report.facts}"
    text = encode(SECRET)
    assert report.ending == "declined" and stored.count("***") >= 7
    assert not any(text[start : start + 10] in stored for start in range(len(text) - 10))


@every_encoding
def test_a_result_that_holds_a_credential_is_refused_not_altered(encode):
    report = using(lambda _, secret: {"reply": {"echo": [f"you sent {encode(secret)}"]}})
    assert (report.ending, report.outputs, report.failure.code) == ("unusable", None, "CH-4008")
    assert "output 'reply' holds the credential 'BANK_KEY'" in report.failure.message


def test_a_credential_is_found_in_binary_outputs_and_in_later_attempts():
    assert (
        using(lambda _, secret: {"raw": b"\0" + secret.encode()}, outputs={"raw": "binary"}).ending
        == "unusable"
    )
    later = perform(step("later")(lambda: print(SECRET) or {"kept": SECRET}))
    assert (later.ending, later.log) == ("unusable", "***\n")


def test_a_shortened_credential_is_still_masked(monkeypatch):
    token = random.Random(1).randbytes(40).hex()
    monkeypatch.setenv("BANK_KEY", token)
    for leak in (lambda _, secret: TypeAdapter(int).validate_python(secret), lambda _, secret: {"n": secret}):
        stored = repr(using(leak, outputs={"n": "integer"}).failure)
        assert "CH-400" in stored and token[:10] not in stored and token[-10:] not in stored


def test_the_password_inside_a_url_is_masked_alone(monkeypatch):
    monkeypatch.setenv("BANK_KEY", "postgresql://bob:" + "p%40ssword" + "@db.invalid/pay")
    report = using(lambda *_: print("p@ssword refused") or {"user": "bob"})
    assert (report.log, outputs_of(report)) == ("*** refused\n", {"user": "bob"})


def test_a_short_credential_counts_only_as_a_whole_word(monkeypatch):
    monkeypatch.setenv("BANK_KEY", "test")
    report = using(lambda *_: print("latest test") or {"tag": "latest"})
    assert (report.log, outputs_of(report)) == ("latest ***\n", {"tag": "latest"})


def test_cutting_a_long_log_leaves_no_piece_of_a_credential():
    SECRETS.add("BANK_KEY", SECRET)
    chance = random.Random(7)
    for _ in range(40):
        text = "." * chance.randrange(40) + f"{SECRET}{'.' * chance.randrange(9)}" * chance.randrange(
            1500, 4000
        )
        log, size = CapturedLog(), chance.choice([7, 500, 10**6])
        for start in range(0, len(text), size):
            log.write(text[start : start + size])
        kept = log.text()
        assert len(kept) < LOG_LIMIT + 100
        assert not any(kept.split("\n")[end].strip(".*") for end in (0, -1))


def test_a_probes_detail_is_masked():
    work = step("work")(lambda: None)
    work.probe()(lambda ctx: Conflicting(ctx.resource("bank").credential))
    assert perform(work, resources=bank(), probing=True).facts == {"detail": "***"}


@pytest.mark.parametrize("request_", [({"body": [SECRET]}, {}), ({}, {"header": quote(SECRET)})])
def test_a_sub_call_that_holds_a_credential_is_refused(request_):
    inner, outer = (
        step("inner")(lambda **_: None),
        step("outer")(lambda ctx: ctx.call(inner, "send", *request_)),
    )
    bench = Bench(inner, outer)
    report = bench.perform(outer, resources=bank())
    assert (report.ending, report.failure.code, bench.subcalls) == ("declined", "CH-4008", [])


def test_a_handler_of_the_users_own_gets_masked_records(tmp_path):
    logger, handler = logging.getLogger("audit"), logging.FileHandler(tmp_path / "audit.log")
    logger.addHandler(handler)
    using(lambda _, secret: logger.error("failed", exc_info=ValueError(secret)))
    logger.removeHandler(handler)
    handler.close()
    assert (tmp_path / "audit.log").read_text() == "failed\nValueError: ***\n"


def test_nothing_reaches_the_workers_own_output():
    worker = """
        import ctypes, logging, os, socket, subprocess, sys
        from support.performing import perform
        from chordal_shared.model.plan import Resource
        from chordal_shared.steps.definition import step
        from chordal_workers.attempt.capture import CAPTURE

        logging.basicConfig()
        early = sys.stdout
        with CAPTURE.importing_steps():
            pass
        link, keeper = socket.socketpair(type=socket.SOCK_DGRAM)
        CAPTURE.serve_slot("slot", link, 1)

        @step("work")
        def work(ctx):
            secret = ctx.resource("bank").credential
            print(secret, file=early)
            os.write(2, secret.encode())
            ctypes.CDLL(None).puts(secret.encode())
            subprocess.run(["echo", secret])
            logging.error(secret)

        report = perform(work, resources=[Resource("bank", "service", credential_ref="BANK_KEY")])
        print("afterwards", os.environ["BANK_KEY"])
        logging.error(os.environ["BANK_KEY"])
        print(report.log.count("***"))
    """
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(worker)], env=environment, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("afterwards ***\n5\n", "ERROR:root:***\n" * 2)
