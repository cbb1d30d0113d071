import urllib.error
from datetime import timedelta

import httpx
import pytest

from chordal_shared.model.attempt import Contract
from chordal_shared.steps.context import Context
from chordal_shared.steps.definition import BadStep, step
from chordal_shared.steps.error_classes import classify, register_error_class
from chordal_shared.steps.resources import ResolvedResource
from chordal_shared.steps.traits import traits_of
from chordal_shared.steps.verdicts import Absent


@pytest.mark.parametrize("window", [None, 60])
def test_the_fleet_is_told_that_a_step_with_a_window_is_not_at_most_once(window):
    charge = step("charge", idempotent=False, dedup_window=window)(lambda: None)
    assert traits_of(charge).is_recoverable == bool(window)


def test_a_step_and_its_probe_stay_ordinary_functions():
    @step("charge", idempotent=False)
    def charge(ctx, amount):
        """Takes money."""
        return {"paid": amount, "key": ctx.idempotency_key}

    @charge.probe(settle=timedelta(minutes=1), patience=5)
    def find():
        return Absent()

    assert charge(Context(idempotency_key="k"), 5) == {"paid": 5, "key": "k"}
    assert (find(), charge.__name__, charge.__doc__) == (Absent(), "charge", "Takes money.")
    assert charge.contract_for({}) == Contract(idempotent=False, probe=True, settle=60, patience=5)
    with pytest.raises(BadStep, match="already has a probe"):
        charge.probe()(find)


@pytest.mark.parametrize("duration", [-1, 0, float("nan"), float("inf"), "30", True])
def test_a_senseless_window_is_refused(duration):
    with pytest.raises(BadStep, match="dedup_window"):
        step("send", dedup_window=duration)


def test_an_empty_name_and_a_generator_are_refused():
    def rows():
        yield {}

    with pytest.raises(BadStep, match="name is text"):
        step(" ")
    with pytest.raises(BadStep, match="generator"):
        step("rows")(rows)


def test_keys_depend_on_the_operation_and_parts_but_not_on_the_attempt():
    first, again, other = Context(iteration=1), Context(iteration=1, attempt=2, fence=9), Context(iteration=2)
    assert first.idempotency_key == again.idempotency_key != other.idempotency_key
    assert first.key_for("ab", "c") == again.key_for("ab", "c") != first.key_for("a", "bc")
    assert (Context().iteration, Context(iteration_path=(4, 2)).iteration) == (None, 2)


def test_a_hand_built_context_gives_resources_notes_and_calls():
    ctx = Context(resources={"bank": ResolvedResource(id="acme", credential="open sesame")})
    inner = step("inner")(lambda ctx, n: {"n": n + 1, "key": ctx.idempotency_key, "unit": ctx.config["unit"]})
    ctx.note(target="acme")
    result = ctx.call(inner, "first", {"n": 1}, {"unit": "kg"})
    assert (result["n"], result["unit"], ctx.facts) == (2, "kg", {"target": "acme"})
    assert result["key"] != ctx.idempotency_key
    assert ctx.resource("bank") is ctx.resource("acme")
    assert "sesame" not in repr(ctx.resource("bank"))
    with pytest.raises(LookupError, match="no resource 'bnak'"):
        ctx.resource("bnak")


@pytest.mark.parametrize(
    ("error", "error_class"),
    [
        (ValueError("try again, transient"), "internal"),
        (OSError(), "internal"),
        (TimeoutError(), "timeout"),
        (ConnectionResetError(), "unavailable"),
        (PermissionError(), "unauthorized"),
        (FileNotFoundError(), "not_found"),
        (httpx.ReadTimeout(""), "timeout"),
        (httpx.ConnectError(""), "unavailable"),
        (httpx.HTTPStatusError("", request=None, response=httpx.Response(429)), "rate_limit"),
        (httpx.HTTPStatusError("", request=None, response=httpx.Response(500)), "internal"),
        (urllib.error.HTTPError("", 422, "", None, None), "invalid_input"),
        (urllib.error.URLError(ConnectionRefusedError()), "unavailable"),
    ],
)
def test_exceptions_have_their_documented_class(error, error_class):
    assert classify(error) == error_class


def test_users_can_class_their_own_exceptions():
    class Flaky(TimeoutError):
        pass

    class Deadlock(Flaky):
        pass

    register_error_class(Flaky, lambda error: "transient" if error.args else None)
    assert (classify(Deadlock("40P01")), classify(Deadlock())) == ("transient", "timeout")
