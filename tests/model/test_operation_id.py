import random

import pytest

from chordal_shared.model import operation_id as ids
from chordal_shared.model.operation_id import Prefix

NODES = ["pay", "each", "a.b-c", "_2", "call", "undo"]
CALLS = ["poll", "a/b", "x#2", "y+3", "z[4]/", "q:undo/", "счёт", "two words"]


def random_scopes(rng):
    """An id, the scopes round it, and the id that first attempts would have given."""
    operation = stable = rng.choice(NODES)
    scopes = []
    for _ in range(rng.randrange(5)):
        kind, node, index = rng.choice(["graph", "iteration", "undo"]), rng.choice(NODES), rng.randrange(200)
        if kind == "undo":
            scopes.append((Prefix(kind, operation, operation), 1))
            operation, stable = ids.undo_prefix(operation) + node, ids.undo_prefix(stable) + node
            continue
        attempt = rng.choice([1, 1, 2, 12])
        named = ids.attempt_id(operation, attempt)
        scopes.append((Prefix(kind, operation, named, index if kind == "iteration" else 0), attempt))
        operation, stable = (
            (ids.subworkflow_prefix(owner) if kind == "graph" else ids.iteration_prefix(owner, index)) + node
            for owner in (named, stable)
        )
    return operation, scopes, stable


@pytest.mark.parametrize("seed", range(3))
def test_an_id_parses_back_into_what_it_was_built_from(seed):
    rng = random.Random(seed)
    for _ in range(300):
        step, scopes, stable = random_scopes(rng)
        kinds = [scope.kind for scope, _ in scopes]
        prefix, node = ids.split_id(step)
        assert prefix + node == step and node in NODES
        assert [(scope, scope.attempt) for scope in ids.scopes_of(step)] == scopes
        assert ids.stable_id(step) == ids.key_id(step) == stable
        assert ids.is_loop_member(step) == (kinds[-1:] == ["iteration"])
        assert not ids.is_call(step)

        name = rng.choice(CALLS)
        call = ids.repeated_call_id(ids.call_id(step, name), rng.randint(1, 3))
        assert ids.is_call(call)
        assert ids.parse_prefix(ids.split_id(call)[0]) == Prefix("call", step, step)
        assert ids.key_id(call) == ids.call_id(stable, name)
        for operation in (step, call):
            assert (ids.step_of(operation), ids.node_of(operation)) == (step, node)
            assert ids.iteration_of(operation) == tuple(
                s.iteration for s, _ in scopes if s.kind == "iteration"
            )
            assert ids.is_in_loop(operation) == ("iteration" in kinds)
            assert ids.is_in_compensator(operation) == ("undo" in kinds)


def test_ids_are_spelled_as_they_are_stored():
    body = ids.iteration_prefix(ids.attempt_id("each", 2), 3) + "pay"
    call = ids.repeated_call_id(ids.call_id(body, "poll"), 2)
    assert call == "each#2[3]/pay:call/poll+2"
    assert body.endswith(ids.loop_member_suffix("pay"))
    assert ids.is_in_iteration_of(call, "each") and not ids.is_in_iteration_of(call, "eac")
    assert ids.within_iteration(call) == "pay:call/poll+2"
    assert ids.undo_prefix("pay") + "refund" == "pay:undo/refund"
    assert ids.compensated_by("child/pay:undo/refund") == "child/pay"


def test_a_name_stands_for_an_operation_and_for_all_that_lies_in_it():
    call = "child/each[3]/pay:call/poll"
    assert list(ids.ancestry_of(call)) == ["child", "child/each", "child/each[3]/pay", call]
    assert all(ids.is_named_by(call, name) for name in ("child", "each", "pay", "child/each[3]/pay"))
    assert not any(ids.is_named_by(call, name) for name in ("chi", "child/each[2]/pay"))


def test_attempts_sort_into_the_order_that_they_ran_in():
    ran = ["a/b[0]/c", "a/b#2[0]/c", "a/b#10[0]/c", "a#2/b[0]/c"]
    assert sorted([*ran[2:], *ran[:2]], key=ids.attempt_order) == ran
