"""Graphs of production runs from the WfCommons project, with their times scaled down."""

import pytest
from lxml import etree

from support.recording import RecordingFleet
from support.servers import reference_folder


@pytest.fixture(scope="module")
def graphs():
    return reference_folder("workflows")


@pytest.fixture(scope="module")
def fleet(graphs, tmp_path_factory):
    with RecordingFleet(tmp_path_factory.mktemp("fleet"), lease=10.0) as fleet:
        fleet.start_workers(2, slots=3, SCALE="0.0002")
        yield fleet


LARGE = [pytest.param(name, marks=pytest.mark.long) for name in ("montage", "epigenomics", "genome1000")]


@pytest.mark.parametrize("name", [*LARGE, "rnaseq", "viralrecon"])
def test_every_node_runs_once_and_none_before_its_predecessors(fleet, graphs, name):
    path = graphs / f"{name}.hxml"
    run = fleet.client.submit(path)
    assert run.wait(170).outcome == "succeeded"
    document = etree.parse(path)
    assert fleet.operations_called(run) == sorted(node.get("id") for node in document.iter("{*}node"))
    calls = {call["operation"]: call for call in fleet.calls(run)}
    for edge in document.iter("{*}edge"):
        assert calls[edge.get("from")]["end"] <= calls[edge.get("to")]["start"]
    assert len({call["worker"] for call in calls.values()}) == 2
