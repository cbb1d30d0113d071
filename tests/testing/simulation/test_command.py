from support.cli import chordal
from support.documents import document, gives, node
from support.simulated import reads, retry

SOURCE = document(
    node("start", gives("n", type="integer"), type="source"),
    node("a", reads(n="start.n"), retry(initialDelay="P3D")),
    node("end", reads(n="start.n"), type="sink"),
)


def simulate(folder, scenario, *arguments, source=SOURCE, **options):
    (folder / "w.hxml").write_bytes(source)
    (folder / "s.txt").write_text(scenario)
    return chordal("simulate", "w.hxml", "--scenario", "s.txt", *arguments, cwd=folder, **options)


def test_json_has_the_status_and_the_trace_and_nothing_is_left_on_disk(tmp_path):
    shown = simulate(tmp_path, "a@1 fail transient", "--input", "n=4", "--json", expect=0).json
    assert (shown["outcome"], shown["outputs"], shown["errors"]) == ("succeeded", {"n": 4}, [])
    retried = {"node": "a", "from": "RUNNING", "to": "RETRYING", "attempt": 1, "errorClass": "transient"}
    assert retried in shown["trace"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["s.txt", "w.hxml"]


def test_a_failed_run_exits_1_and_the_report_says_what_was_skipped(tmp_path):
    out = simulate(tmp_path, "a fail unavailable rail down", "--trace", expect=1).out
    assert all(text in out for text in ("rail down", "RETRYING", "9 d passed", "does not check principals"))


def test_an_invalid_document_exits_1_and_a_wrong_scenario_2(tmp_path):
    assert "HX-1101" in simulate(tmp_path, "", source=document(node("a"), node("a")), expect=1).err
    assert "s.txt:1: there is no node 'b'" in simulate(tmp_path, "b ok", expect=2).err
