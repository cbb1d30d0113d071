"""The execution cases and the specification's own examples and traces, in simulation."""

import json

import pytest

from chordal.testing.simulation import Simulation, simulate
from support.documents import cases
from support.lifecycle import assert_matches_case, assert_sound
from support.servers import reference_folder

EXAMPLES = ["config-rollout", "document-triage", "invoice-approval", "pick-and-place", "weight-training"]


def example(name):
    return reference_folder("harnessxml") / "examples" / f"{name}.hxml"


@pytest.mark.parametrize("case", cases("execution"), ids=lambda case: case["name"])
def test_an_execution_case_ends_as_it_says(case):
    simulation = Simulation(case["xml"].encode(), case["scenario"])
    result = simulation.finish()
    assert_matches_case(case, result, result.trace)
    assert_sound(simulation.run)


@pytest.mark.parametrize(
    ("name", "document", "outcome"),
    [
        ("classify-retries", "document-triage", "succeeded"),
        ("low-confidence", "document-triage", "succeeded"),
        ("payment-fails", "invoice-approval", "compensated"),
    ],
)
def test_an_official_trace_is_reproduced_move_for_move(name, document, outcome):
    folder = reference_folder("harnessxml")
    official, _ = json.JSONDecoder().raw_decode((folder / "traces" / f"{name}.trace.json").read_text())
    result = simulate(example(document), folder / "scenarios" / f"{name}.txt")
    assert result.trace == [{k: v for k, v in move.items() if k != "detail"} for move in official]
    assert result.outcome == outcome


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_official_example_succeeds_on_default_answers(name):
    simulation = Simulation(example(name))
    result = simulation.finish()
    assert (result.outcome, result.errors) == ("succeeded", [])
    assert_sound(simulation.run)


def test_a_declined_invoice_is_not_paid():
    result = simulate(example("invoice-approval"), "clerk_review ok approved=false")
    assert result.outcome == "succeeded"
    assert [result.nodes[node] for node in ("approval_gate", "post_ledger", "pay", "audit")] == [
        "PENDING"
    ] * 4


def test_an_invoice_is_not_paid_once_its_ledger_entry_has_failed():
    result = simulate(example("invoice-approval"), "post_ledger fail")
    assert (result.outcome, result.nodes["pay"], result.nodes["audit"]) == ("failed", "PENDING", "PENDING")


def test_a_null_that_would_fail_a_real_run_is_a_note():
    notes = simulate(example("pick-and-place")).notes
    assert any("place_part" in note and "HX-4101" in note for note in notes)
