"""Real steps that follow the scenario of the execution case that their run is named after."""

import json
import re
import time
from pathlib import Path

from chordal import StepError, step
from chordal.language.planning.planner import plan_document
from chordal.rules.graph_index import Program
from chordal.testing.simulation import Fail, Ok, Timeout
from chordal.testing.simulation.scenario import Scenario
from chordal.testing.simulation.stubs import default_outputs

TEXT = (Path(__file__).parents[1] / "cases" / "execution.jsonl").read_text()
CASES = {case["name"]: case for case in map(json.loads, TEXT.splitlines())}


def follow_the_scenario(ctx, **inputs):
    case = CASES[ctx.run_id]
    program = Program(plan_document(case["xml"].encode()).plan)
    at = program.locate(ctx.operation)
    answer = Scenario(case["scenario"], program).script_for(at, ctx.attempt) or Ok()
    if isinstance(answer, Fail):
        raise StepError(answer.message, error_class=answer.error_class)
    if isinstance(answer, Timeout):
        time.sleep(600)
    return default_outputs(at.node) if answer.outputs is None else answer.outputs


for name in {name for case in CASES.values() for name in re.findall(r'impl="([^"]+)"', case["xml"])}:
    globals()[name] = step(name)(follow_the_scenario)
