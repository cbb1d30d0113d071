import subprocess
import sys

import pytest

from chordal import Absent, Committed, Refused, StepError, step
from chordal.testing import crash_test

AFTER_THE_EFFECT = ["after the call", "before the commit"]
FROZEN = "frozen before the call"


@pytest.fixture
def books():
    return []


def payer(books, **options):
    @step("pay", **{"idempotent": False, **options})
    def pay(ctx, cents):
        books.append(ctx.idempotency_key)
        return {"receipt": ctx.idempotency_key}

    return pay


def look_in(books):
    def probe(ctx):
        return Committed({"receipt": ctx.idempotency_key}) if ctx.idempotency_key in books else Absent()

    return probe


def try_out(pay, books, **options):
    return crash_test(pay, {"cents": 5}, count=lambda: len(books), **options)


def test_a_step_with_a_sound_probe_has_one_effect_at_every_point(books):
    pay = payer(books)
    pay.probe(settle=30)(look_in(books))
    report = try_out(pay, books)
    assert [(found.effects, found.outcome) for found in report.findings] == [(1, "succeeded")] * 6, report
    assert [found.outputs["receipt"] for found in report.findings] == books
    assert [found.verdicts[-1:] for found in report.findings] == [
        *[()] * 2,
        ("absent",),
        *[("committed",)] * 2,
        ("absent",),
    ]


def test_a_payment_that_claims_to_be_idempotent_is_repeated(books):
    report = try_out(payer(books, idempotent=True), books)
    assert report.problems == dict.fromkeys([*AFTER_THE_EFFECT, FROZEN], "repeated")
    assert "FAIL  after the call: the effect was repeated (2 effects" in str(report)


def test_the_node_can_make_a_step_non_idempotent_and_with_no_probe_it_is_held(books):
    report = try_out(payer(books, idempotent=True), books, idempotent=False)
    assert (report.problems, report.held) == ({}, ["before the call", *AFTER_THE_EFFECT])


@pytest.mark.long
@pytest.mark.parametrize(
    ("verdict", "problems"),
    [
        (Absent, dict.fromkeys(AFTER_THE_EFFECT, "repeated")),
        (lambda: Committed({}), {"before the call": "lost"}),
        (lambda: 1 / 0, dict.fromkeys(["before the call", *AFTER_THE_EFFECT], "unsettled")),
    ],
)
def test_a_probe_that_does_not_look_is_found_out(books, verdict, problems):
    pay = payer(books)
    pay.probe(settle=1)(lambda: verdict())
    assert try_out(pay, books).problems == problems


def test_a_probe_that_claims_a_fence_without_setting_one_is_found_out(books):
    pay = payer(books)
    pay.probe(fences=True)(look_in(books))
    assert try_out(pay, books).problems == {FROZEN: "repeated"}


def test_a_probe_that_sets_its_fence_passes(books):
    barred = {}

    @step("pay", idempotent=False)
    def pay(ctx, cents):
        if ctx.fence <= barred.get(ctx.idempotency_key, 0):
            raise StepError("fenced")
        books.append(ctx.idempotency_key)

    @pay.probe(fences=True)
    def find(ctx):
        barred[ctx.idempotency_key] = ctx.fence
        return Committed({}) if ctx.idempotency_key in books else Absent()

    report = try_out(pay, books)
    assert (report.problems, report.held) == ({}, [])


def test_a_probe_that_reads_a_note_made_after_the_call_fails_between_the_two(books):
    notes = []

    @step("pay", idempotent=False)
    async def pay(ctx, cents):
        books.append(ctx.idempotency_key)
        notes.append(ctx.idempotency_key)

    pay.probe(settle=1)(look_in(notes))
    assert try_out(pay, books).problems == {"after the call": "repeated"}


def test_a_dedup_window_passes_only_if_the_remote_ignores_a_repeat(books):
    pay = payer(books, dedup_window=3600)
    assert crash_test(pay, {"cents": 5}, count=lambda: len(set(books))).problems == {}
    assert set(try_out(pay, books).problems.values()) == {"repeated"}


def test_each_of_a_steps_calls_gets_a_crash_of_its_own_even_through_a_plain_step(books):
    pay = payer(books)
    pay.probe(settle=1)(look_in(books))

    @step("forward")
    def forward(ctx, cents):
        return ctx.call(pay, "inner", {"cents": cents})

    @step("split")
    def split(ctx, cents):
        ctx.call(pay, "seller", {"cents": cents - 1})
        ctx.call(forward, "fee", {"cents": 1})

    report = try_out(split, books, effects=2, calls=[pay, forward])
    assert (report.problems, report.held) == ({}, []), report
    verdicts = {found.point: found.verdicts for found in report.findings}
    assert verdicts["after call 1"] == verdicts["after call 2"] == ("committed",)


def test_reset_clears_a_remote_that_is_not_keyed():
    flags = set()

    @step("raise-flag")
    def raise_flag():
        flags.add("up")

    assert crash_test(raise_flag, count=lambda: len(flags), reset=flags.clear).problems == {}


def test_a_step_that_does_not_fit_its_inputs_is_reported_with_the_reason(books):
    report = crash_test(payer(books), {"pence": 5}, count=lambda: len(books))
    assert report.problems["no crash"] == "failed" and "pence" in str(report)


def test_a_sound_probe_passes_however_long_its_time_to_settle():
    keys = []

    @step("slow to settle", idempotent=False)
    def pay(ctx):
        keys.append(ctx.idempotency_key)

    pay.probe(settle=7 * 86400)(lambda ctx: Committed({}) if ctx.idempotency_key in keys else Absent())
    assert crash_test(pay, count=lambda: len(keys)).problems == {}


def test_a_broken_step_does_not_pass_by_being_held():
    @step("broken", idempotent=False)
    def broken():
        raise TypeError("a typo")

    report = crash_test(broken, count=lambda: 0)
    assert report.problems == {"no crash": "failed"} and "a typo" in str(report)


def test_a_plain_function_is_refused():
    with pytest.raises(Refused, match="decorate it with @step"):
        crash_test(print, count=int)


USERS_TEST = """
import sys
from chordal import step

def test_the_plugin_is_light():
    assert not {"redis", "fakeredis", "celery", "lxml"} & set(sys.modules)

def test_pay(crash_kit):
    books = []
    crash_kit(step("pay")(lambda: books.append(1)), count=lambda: len(books))
"""


def test_the_fixture_is_installed_and_fails_a_test_by_naming_the_point(tmp_path):
    (tmp_path / "test_pay.py").write_text(USERS_TEST)
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 1 passed" in done.stdout, done.stdout
    assert "FAIL  before the commit: the effect was repeated" in done.stdout
