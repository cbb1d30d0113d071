"""The execution cases on real workers, which must agree with the simulation."""

import re
from pathlib import Path

import pytest

from chordal.language.planning.planner import plan_document
from chordal.rules.graph_index import Program
from chordal.testing.simulation import simulate
from chordal.testing.simulation.scenario import Scenario
from support.documents import cases
from support.fleet import Fleet
from support.lifecycle import assert_legal, assert_matches_case


def hurried(xml):
    xml = re.sub(r'(<timeout [^>]*duration=)"[^"]+"', r'\1"PT2S"', xml)
    return re.sub(r'initialDelay="[^"]+"', 'initialDelay="PT0.01S"', xml).encode()


def inputs_of(case):
    """What the scenario has its sources give."""
    program = Program(plan_document(case["xml"].encode()).plan)
    scenario = Scenario(case["scenario"], program)
    return {
        name: scenario.script_for(program.locate(source), 1).outputs[port]
        for name, (source, port) in program.plan.graphs[0].inputs.items()
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    steps = Path(__file__).with_name("scripted_steps.py")
    with Fleet(tmp_path_factory.mktemp("fleet"), steps=[steps], lease=10.0) as fleet:
        fleet.start_workers(2, slots=2)
        yield {
            case["name"]: fleet.client.submit(hurried(case["xml"]), inputs_of(case), case["name"])
            for case in cases("execution")
        }


@pytest.mark.parametrize("case", cases("execution"), ids=lambda case: case["name"])
def test_an_execution_case_ends_as_it_says(runs, case):
    run = runs[case["name"]]
    status = run.wait(120)
    assert_matches_case(case, status, run.trace())
    assert_legal(run)
    simulated = simulate(case["xml"].encode(), case["scenario"])
    assert (status.nodes, status.outputs) == (simulated.nodes, simulated.outputs)
