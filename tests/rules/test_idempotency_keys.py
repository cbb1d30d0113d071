"""What an idempotency key is derived from."""

from chordal import Workflow
from chordal_shared.model.attempt import Contract
from support.stage import Stage, call, end


def payroll(name="payroll", **options):
    flow = Workflow(name)
    flow.source("given", outputs={"rates": "json"})
    flow.task("pay", "pay", **options)
    return flow


def key_of(flow, inputs=None):
    return call(Stage(Contract(idempotent=False), flow, inputs or {"rates": 0}).claim()).key_seed


def test_runs_with_one_id_have_different_keys_if_their_workflows_or_inputs_differ():
    keys = [key_of(payroll()), key_of(payroll("suppliers")), key_of(payroll(), {"rates": {"a": 1}})]
    assert len(set(keys)) == 3


def test_a_submission_repeated_on_a_new_ledger_sends_the_same_keys_even_from_a_mended_document():
    assert key_of(payroll(), {"rates": {"a": 1, "b": 2}}) == key_of(
        payroll(timeout=5), {"rates": {"b": 2, "a": 1}}
    )


def test_a_fork_with_other_inputs_keeps_the_first_runs_keys():
    stage = Stage(Contract(), payroll(), {"rates": 1})
    first = call(assignment := stage.claim()).key_seed
    end(assignment, "raised")
    stage.run.fork(inputs={"rates": 2})
    assert call(stage.claim()).key_seed == first
