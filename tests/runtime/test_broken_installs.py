from chordal import Workflow
from support.fleet import Fleet
from support.servers import wait_until


def test_an_adapter_whose_driver_cannot_be_imported_fails_having_done_nothing(tmp_path):
    (tmp_path / "psycopg.py").write_text("raise ImportError('no libpq')")
    flow = Workflow("driver")
    database = flow.resource("db", "datastore", uri=f"postgresql:///none?host={tmp_path}")
    flow.task("write", "chordal.postgres", config={"sql": "select 1"}, resources={"db": database})
    with Fleet(tmp_path, allow=("chordal.postgres",)) as fleet:
        fleet.start_worker(PYTHONPATH=str(tmp_path))
        status = fleet.client.submit(flow).wait(60)
    assert status.outcome == "failed"
    assert "no libpq" in status.errors[0]["message"]


def test_a_run_says_that_its_installed_step_cannot_be_imported(tmp_path):
    (tmp_path / "plugin.py").write_text("raise RuntimeError('half installed')")
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[chordal.steps]\nplugin.work = plugin:work\n")
    flow = Workflow("plugin")
    flow.task("work", "plugin.work")
    with Fleet(tmp_path) as fleet:
        worker = fleet.start_worker(PYTHONPATH=str(tmp_path))
        run = fleet.client.submit(flow)
        wait_until(lambda: "can import step 'plugin.work'" in " ".join(run.waiting_for()), "the reason")
        assert worker.log.read_text().count("RuntimeError: half installed") == 1
