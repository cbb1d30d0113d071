import pytest

from chordal import Workflow, step
from chordal.language.planning.planner import plan_document
from chordal_shared.errors import ChordalError
from chordal_shared.resources import available
from chordal_shared.settings import BadSetting, load_settings

HALF_A_GIGABYTE = 2**29


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"cpu.max": "50000 100000", "memory.max": HALF_A_GIGABYTE}),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50 100", "a/b/memory.max": HALF_A_GIGABYTE}),
        (
            "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": 50,
                "cpu,cpuacct/cpu.cfs_period_us": 100,
                "memory/memory.limit_in_bytes": HALF_A_GIGABYTE,
            },
        ),
    ],
)
def test_a_worker_has_what_its_control_group_allows(tmp_path, own, files):
    host = available(tmp_path)
    assert host.millicpus >= 1000 and host.memory > HALF_A_GIGABYTE
    for name, text in {"../../../proc/self/cgroup": own, **files}.items():
        (path := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert available(tmp_path) == (500, HALF_A_GIGABYTE)


def test_a_node_s_request_is_laid_over_the_document_s():
    flow = Workflow("heavy", cpus=2, memory="1G")
    flow.task("own", "work", memory="512Mi"), flow.task("plain", "work")
    nodes = plan_document(flow.to_bytes()).plan.graphs[0].nodes.values()
    assert [(node.millicpus, node.memory) for node in nodes] == [(2000, HALF_A_GIGABYTE), (2000, 2**30)]


@pytest.mark.parametrize(
    "wrong", [{"cpus": 0}, {"cpus": "many"}, {"cpus": float("nan")}, {"memory": "8"}, {"memory": "lots"}]
)
def test_a_request_that_makes_no_sense_is_refused_wherever_it_is_given(wrong):
    (name,) = wrong
    with pytest.raises(ChordalError, match=f"{name} must be"):
        step("heavy", **wrong)(lambda: None)
    with pytest.raises(BadSetting, match=name):
        load_settings(**wrong)
    with pytest.raises(ChordalError):
        flow = Workflow("heavy")
        flow.task("own", "work", **wrong)
        plan_document(flow.to_bytes())
