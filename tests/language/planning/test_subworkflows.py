import fsspec
import pytest

from chordal.language.findings import InvalidDocument
from chordal.language.planning.planner import plan_document
from chordal_shared.identities import digest
from support.documents import document, node, tag

CHILD = document(node("work"), id="child")


def call(id, href, *children, **attributes):
    return node(id, *children, tag("subworkflow", href=href, **attributes), type="subworkflow")


def plan_folder(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(source)
    first = folder / next(iter(files))
    return plan_document(first.read_bytes(), location=str(first))


def test_each_child_is_pinned_once_and_found_from_its_own_parent(tmp_path):
    files = {
        "main.hxml": document(
            call("a", "my%20parts/middle.hxml"), call("b", "leaf.hxml", digest=digest(CHILD))
        ),
        "my parts/middle.hxml": document(call("c", "../leaf.hxml"), id="middle"),
        "leaf.hxml": CHILD,
    }
    planned = plan_folder(tmp_path, files)
    main, middle, _ = planned.plan.graphs
    assert planned.documents == tuple(files.values())
    assert [each.subworkflow.graph for each in (*main.nodes.values(), middle.nodes["c"])] == [1, 2, 2]


def test_a_url_is_read_through_fsspec_and_may_not_name_a_local_file(tmp_path):
    (tmp_path / "local.hxml").write_bytes(CHILD)
    files = fsspec.filesystem("memory")
    files.pipe("/pinning/child.hxml", CHILD)
    parent = document(call("a", "child.hxml"), call("b", (tmp_path / "local.hxml").as_uri()))
    nodes = plan_document(parent, location="memory://pinning/main.hxml").plan.graphs[0].nodes
    files.rm("/pinning", recursive=True)
    assert nodes["a"].subworkflow.graph == 1
    assert "local file" in nodes["b"].subworkflow.problem


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"href": "absent.hxml"}, "No such file"),
        ({"href": "."}, "not a regular file"),
        ({"href": "bad.hxml"}, "HX-1102"),
        ({"href": "child.hxml", "digest": digest(b"other")}, "not the one declared"),
        ({"href": "child.hxml", "digest": "md5:00"}, "sha256"),
        ({"href": "nonsense://child.hxml"}, "cannot be used"),
    ],
)
def test_a_child_that_cannot_be_pinned_leaves_its_node_to_fail_wherever_the_files_lie(
    tmp_path, attributes, reason
):
    files = {"main.hxml": document(call("a", **attributes)), "child.hxml": CHILD, "bad.hxml": document()}
    here, there = plan_folder(tmp_path / "here", files), plan_folder(tmp_path / "there", files)
    pinned = here.plan.graphs[0].nodes["a"].subworkflow
    assert pinned.graph is None and reason in pinned.problem
    assert [found.code for found in here.warnings] == ["HX-4109"]
    assert here.plan == there.plan


def test_recursion_is_refused_even_through_a_symbolic_link(tmp_path):
    (tmp_path / "again").symlink_to(".")
    with pytest.raises(InvalidDocument, match="HX-3002"):
        plan_folder(
            tmp_path, {"a.hxml": document(call("x", "b.hxml")), "b.hxml": document(call("x", "again/a.hxml"))}
        )


def test_subworkflows_nest_64_deep_and_no_more(tmp_path):
    def chain(depth):
        files = {
            f"{n}.hxml": document(call("x", f"{n + 1}.hxml"), call("y", f"{n + 1}.hxml"))
            for n in range(depth)
        }
        return plan_folder(tmp_path, {**files, f"{depth}.hxml": CHILD})

    assert len(chain(64).plan.graphs) == 65
    with pytest.raises(InvalidDocument, match="CH-2003"):
        chain(65)


def test_a_child_with_an_effect_is_never_retried_as_a_whole(tmp_path):
    files = {
        "main.hxml": document(
            *[call(name, f"{name}.hxml", tag("retry", maxAttempts=2)) for name in ("safe", "outer")]
        ),
        "safe.hxml": CHILD,
        "outer.hxml": document(call("x", "pay.hxml")),
        "pay.hxml": document(node("pay", idempotent="false")),
    }
    planned = plan_folder(tmp_path, files)
    nodes = planned.plan.graphs[0].nodes
    assert (nodes["safe"].retry.max_attempts, nodes["outer"].retry) == (2, None)
    assert [found.code for found in planned.warnings] == ["CH-2104"]


def test_a_changed_child_changes_both_fingerprints(tmp_path):
    parent = document(call("a", "child.hxml"))
    old = plan_folder(tmp_path, {"main.hxml": parent, "child.hxml": CHILD}).plan
    new = plan_folder(tmp_path, {"main.hxml": parent, "child.hxml": CHILD.replace(b"work", b"rest")}).plan
    assert old.graph_fingerprint != new.graph_fingerprint and old.fingerprint != new.fingerprint
