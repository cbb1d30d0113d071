import json
import random
import shutil
import subprocess

import pytest

from chordal import Client
from chordal.history.sealed.bundle import archive_path
from chordal.history.sealed.summary import summary_of
from chordal.language.document.signing import generate_key
from chordal.rules.transaction import Transaction
from chordal_shared.errors import ChordalError, Refused
from chordal_shared.model.records import Conflict
from chordal_shared.settings import Settings
from chordal_shared.store.store import blob_path
from support.cli import chordal
from support.evidence import (
    SECRET,
    finished,
    finished_story,
    fix_digests,
    large_values,
    read_lines,
    rewrite_lines,
    story,
    sums,
)
from support.servers import free_port


def verify(folder, *keys):
    return Client(settings=Settings()).verify(folder, keys)


def told(found):
    return "\n".join(f"{problem.file}: {problem.message}" for problem in found.problems)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for name in ("release", "stranger"):
        pair = generate_key()
        (folder / f"{name}.key").write_bytes(pair.private)
        (folder / f"{name}.pub").write_bytes(pair.public)
    return folder


@pytest.fixture(scope="module")
def exported(fleet, keys, tmp_path_factory):
    folder, run = tmp_path_factory.mktemp("exported"), finished_story(fleet, "story")
    run.export(folder / "plain")
    run.export(folder / "signed", sign=keys / "release.key")
    finished(fleet, large_values(), {"times": 100_000}).export(folder / "large")
    return folder


@pytest.fixture
def bundle(exported, tmp_path):
    return shutil.copytree(exported / "plain", tmp_path / "my bündle")


@pytest.fixture
def signed(exported, tmp_path):
    return shutil.copytree(exported / "signed", tmp_path / "signed")


def test_a_bundle_holds_the_whole_story(bundle):
    attempts = [line for line in read_lines(bundle / "attempts.jsonl") if line["operation"] == "fetch"]
    assert [(line["attempt"], line["ending"]) for line in attempts] == [(1, "RETRYING"), (2, "SUCCEEDED")]
    assert all(line["worker"] and line["task"] and 0 < line["started"] <= line["ended"] for line in attempts)
    (effect,) = read_lines(bundle / "effects.jsonl")
    assert (effect["guarantee"], effect["verdicts"], list(effect["receipt"])) == (
        "reconciled",
        ["committed"],
        ["receipt"],
    )
    events = {line["event"]: line for line in read_lines(bundle / "events.jsonl")}
    assert events["decision"]["detail"]["by"] == "tester"
    assert events["log"]["detail"]["text"].endswith(effect["key"] + "\n")
    assert events["offered"]["detail"]["queue"] == "default"
    lineage = {line["operation"]: line for line in read_lines(bundle / "lineage.jsonl")}
    assert lineage["end"]["sources"] == ["pay", "fetch"]
    assert (bundle / "document.hxml").read_bytes() == story().to_bytes()


@pytest.mark.parametrize("kind", ["plain", "signed", "large"])
def test_any_changed_byte_and_any_missing_file_is_named(exported, tmp_path, kind):
    folder, rng = shutil.copytree(exported / kind, tmp_path / "copy"), random.Random(kind)
    assert verify(folder).intact
    for file in sorted(folder.iterdir()):
        content = file.read_bytes()
        for position in {0, len(content) - 1, *(rng.randrange(len(content)) for _ in range(20))}:
            changed = bytearray(content)
            changed[position] ^= 1 << rng.randrange(8)
            file.write_bytes(changed)
            assert file.name in told(verify(folder)), (file.name, position)
        file.unlink()
        assert f"{file.name}: is missing" in told(verify(folder))
        file.write_bytes(content)


def test_every_byte_of_the_manifest_counts(bundle):
    content = (bundle / "manifest.json").read_bytes()
    for position in range(0, len(content), 3):
        (bundle / "manifest.json").write_bytes(
            content[:position] + bytes([content[position] ^ 2]) + content[position + 1 :]
        )
        assert "manifest.json" in told(verify(bundle)), position


def without(operation, *events):
    return lambda lines: [
        one for one in lines if not (one["operation"] == operation and one["event"] in events)
    ]


def setting(key, name, change):
    def edit(lines):
        for line in lines:
            if (line.get("operation"), line.get("event")) == name or line.get("field") == name:
                line[key] = change(line[key])
        return lines

    return edit


def paying_first(lines):
    paid = [line for line in lines if line["operation"] == "pay"]
    rest = [line for line in lines if line["operation"] != "pay"]
    return [rest[0], *({**line, "write": 0} for line in paid), *rest[1:]]


def paying_twice(lines):
    at = next(i for i, line in enumerate(lines) if line["event"] == "unknown") + 1
    again = [("RUNNING>RETRYING", 1), ("RETRYING>READY", 1), ("READY>RUNNING", 2)]
    return [*lines[:at], *({**lines[at - 1], "event": e, "attempt": n} for e, n in again), *lines[at:]]


FORGERIES = {
    "is not a legal transition": (
        "events",
        setting("event", ("pay", "READY>RUNNING"), lambda _: "READY>SUCCEEDED"),
    ),
    "cannot happen: it was READY": ("events", without("pay", "READY>RUNNING")),
    "no attempt of it succeeded": (
        "events",
        setting("event", ("pay", "RUNNING>SUCCEEDED"), lambda _: "RUNNING>FAILED"),
    ),
    "and no verdict does": ("events", setting("detail", ("pay", "verdict"), lambda _: {"verdict": "absent"})),
    "its events say otherwise": (
        "events",
        setting("detail", ("route", "RUNNING>SUCCEEDED"), lambda _: {"routed": "decline"}),
    ),
    "before that operation has begun": (
        "events",
        setting("operation", ("pay", "offered"), lambda _: "ghost"),
    ),
    "and the records 'other'": (
        "records",
        setting("value", "@head", lambda head: {**head, "first_run": "other"}),
    ),
    "was never settled": ("events", without("pay", "settled")),
    "comes while its effect is unknown": ("events", paying_twice),
    "which it waits for, is PENDING": ("events", paying_first),
    "starts attempt 2 after attempt 0": (
        "events",
        lambda lines: [one for one in lines if (one["operation"], one["attempt"]) != ("fetch", 1)],
    ),
    "not those of a recorded decision": (
        "events",
        setting("detail", ("approve", "decision"), lambda detail: {**detail, "outputs": {"ok": False}}),
    ),
    "but has no events": ("events", lambda lines: [one for one in lines if one["operation"] != "audit"]),
    "the run never ends": ("events", without("", "ended")),
    "gives the outcome as failed": (
        "events",
        setting("detail", ("", "ended"), lambda _: {"outcome": "failed"}),
    ),
    "follows write": ("events", lambda lines: [one for one in lines if one["write"] != 1]),
    "attempts.jsonl: is not what": ("events", setting("worker", ("pay", "READY>RUNNING"), lambda _: "other")),
    "events.jsonl: cannot be read": ("events", lambda lines: [*lines, {"write": "soon"}]),
    "is unsettled: it is unknown": (
        "records",
        setting("value", "pay", lambda op: {**op, "effect": {**op["effect"], "status": "unknown"}}),
    ),
    "has no record of its effect": ("records", setting("value", "pay", lambda op: {**op, "effect": None})),
    "that pay did not give": (
        "records",
        setting("value", "pay", lambda op: {**op, "outputs": {"receipt": "x"}}),
    ),
    "comes from no successful attempt": (
        "records",
        setting("value", "@result", lambda result: {**result, "outputs": {"receipt": "forged"}}),
    ),
    "has events, but no record": ("records", lambda lines: [one for one in lines if one["field"] != "audit"]),
    "out of order": ("records", lambda lines: [*lines, lines[-1]]),
    "does not fit the rest": ("records", lambda lines: [*lines, {"field": "zebra", "value": {}}]),
    "effects.jsonl: is not what": ("effects", lambda lines: [{**lines[0], "key": "0" * 32}]),
    "plan.json: and document.hxml are not": ("document", None),
}


@pytest.mark.parametrize("complaint", FORGERIES)
def test_a_forgery_with_fresh_digests_is_caught_as_inconsistent(bundle, complaint):
    file, change = FORGERIES[complaint]
    if change:
        rewrite_lines(bundle / f"{file}.jsonl", change)
    else:
        (bundle / "document.hxml").write_bytes(sums().to_bytes())
    fix_digests(bundle)
    assert complaint in told(verify(bundle))


def test_no_edit_makes_verify_fail_to_answer(exported, tmp_path):
    rng = random.Random(3)
    for number in range(150):
        folder = shutil.copytree(exported / "plain", tmp_path / str(number))
        file = folder / rng.choice(["events.jsonl", "records.jsonl"])
        lines = read_lines(file)
        target = rng.choice(lines)
        while (
            isinstance(inner := target[key := rng.choice(list(target))], dict)
            and inner
            and rng.random() < 0.8
        ):
            target = inner
        target[key] = rng.choice([None, "", "x]/y:undo/", -1, [], {}, {"$blob": 3}, {"$blob": "../x"}])
        rewrite_lines(file, lambda _, lines=lines: lines)
        fix_digests(folder)
        found = verify(folder)
        assert found.intact == (not found.problems)


def test_a_legal_edit_is_caught_only_by_a_trusted_signature(bundle, signed, keys):
    assert verify(signed, keys / "release.pub").signed_by == "release"
    assert "proves nothing" in verify(signed).notes[0]
    for folder in (bundle, signed):
        rewrite_lines(folder / "events.jsonl", without("fetch", "log"))
        fix_digests(folder)
    assert verify(bundle).intact
    assert "manifest.sig: does not match" in told(verify(signed, keys / "release.pub"))


def test_a_signature_that_was_stripped_or_is_a_strangers_is_refused(signed, keys):
    assert "not a trusted key" in told(verify(signed, keys / "stranger.pub"))
    (signed / "manifest.sig").unlink()
    fix_digests(signed, lambda manifest: manifest.pop("signer"))
    assert "not signed" in told(verify(signed, keys / "release.pub"))
    trusting = Client(settings=Settings(trusted_keys=(str(keys / "release.pub"),)))
    assert "not signed" in told(trusting.verify(signed))


@pytest.mark.skipif(not (shutil.which("openssl") and shutil.which("sha256sum")), reason="needs both tools")
def test_common_tools_check_the_manifest(signed, keys):
    subprocess.run(["sha256sum", "-c", "manifest.sha256"], cwd=signed, check=True)
    check = "openssl pkeyutl -verify -rawin -pubin -in manifest.json -sigfile manifest.sig -inkey"
    subprocess.run([*check.split(), keys / "release.pub"], cwd=signed, check=True)


def test_a_later_format_is_refused_and_not_guessed_at(bundle):
    fix_digests(bundle, lambda manifest: manifest.update(format=2))
    with pytest.raises(ChordalError, match="bundle format 2"):
        verify(bundle)


def test_the_command_needs_no_redis_and_exits_1_on_damage(bundle, fleet, tmp_path):
    nowhere = {"CHORDAL_URL": f"redis://127.0.0.1:{free_port()}/0"}
    assert (
        chordal("verify", bundle, "--json", cwd=tmp_path, env=nowhere, expect=0).json["evidence"]
        == "verified"
    )
    assert "were not looked for" in chordal("verify", "story", fleet=fleet, env=nowhere, expect=0).out
    (bundle / "manifest.json").unlink()
    assert "manifest.json: is missing" in chordal("verify", bundle, cwd=tmp_path, expect=1).out
    assert not (tmp_path / ".chordal").exists()


def test_verifying_a_run_seals_it_and_marks_it_until_damage_is_found(fleet, tmp_path):
    run = finished(fleet, large_values(), {"times": 90_000})
    assert run.verify().intact
    assert run.status().evidence == "verified"
    digest = run.export(tmp_path / "first").outputs["text"]
    (fleet.folder / "store" / blob_path(digest)).write_text('"other"')
    assert digest in told(run.verify())
    assert summary_of(fleet.client.engine.ledger, run.id).evidence == "finalized"
    with pytest.raises(ChordalError, match="damaged"):
        run.export(tmp_path / "second")
    assert not (tmp_path / "second").exists()


def test_a_damaged_or_missing_archive_does_not_verify(fleet):
    run, other, rng = (
        finished(fleet, sums(), {"items": [1]}),
        finished(fleet, sums(), {"items": [2]}),
        random.Random(1),
    )
    assert run.verify().intact and other.verify().intact
    archive, others = (fleet.folder / "store" / archive_path("default", one.id) for one in (run, other))
    content, trace = archive.read_bytes(), run.trace()
    for position in rng.sample(range(len(content)), 150):
        archive.write_bytes(content[:position] + bytes([content[position] ^ 0x55]) + content[position + 1 :])
        # Some bytes of an archive, such as its files' dates, are no part of the bundle.
        assert not run.verify().intact or run.trace() == trace
    archive.write_bytes(others.read_bytes())
    assert "the ledger has" in told(run.verify())
    archive.unlink()
    assert "is not in the store" in told(run.verify())


def test_a_conflict_reported_after_sealing_is_not_hidden(fleet, tmp_path):
    run = finished_story(fleet)
    assert run.verify().intact

    def report(tx: Transaction):
        tx.outbox.conflicts.append(Conflict(run.id, "pay", 1, "key-1", "a frozen slot"))

    fleet.client.engine.apply_rule("", report)
    assert "key-1" in told(run.verify())
    run.export(tmp_path / "open")
    assert "key-1" in told(verify(tmp_path / "open"))
    run.acknowledge("pay", reason="refunded")
    run.export(tmp_path / "acknowledged")
    for found in (run.verify(), verify(tmp_path / "acknowledged")):
        assert found.intact and "refunded" in found.notes[0]


def test_export_overwrites_nothing_and_needs_an_ended_run(fleet, bundle, tmp_path):
    before = json.loads((bundle / "manifest.json").read_text())
    with pytest.raises(Refused, match="not an empty folder"):
        finished(fleet, sums(), {"items": [1]}).export(bundle)
    assert verify(bundle).run == before["run"]
    with pytest.raises(Refused, match="has not ended"):
        fleet.client.submit(story(), {"secret": SECRET, "amount": 1}).export(tmp_path / "early")
