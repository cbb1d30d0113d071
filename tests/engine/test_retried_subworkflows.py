from chordal import Retry, Workflow
from support.recording import RecordingFleet


def test_what_was_undone_is_never_sent_again_under_its_old_key(tmp_path):
    child = Workflow("child")
    pay = child.task("pay", "quick", outputs=["y"])
    pay.undone_by(child.task("refund", "quick", outputs=["y"]))
    child.task("confirm", "refuse", after=pay)
    (tmp_path / "child.hxml").write_bytes(child.to_bytes())
    flow = Workflow("parent")
    flow.subworkflow("order", str(tmp_path / "child.hxml"), retry=Retry(3, "none"))
    with RecordingFleet(tmp_path) as fleet:
        fleet.start_worker()
        run = fleet.client.submit(flow)
        status = run.wait(60)
        assert status.outcome == "compensated"
        assert "order/pay was undone" in status.errors[-1]["message"]
        assert fleet.operations_called(run) == ["order/pay", "order/pay:undo/refund"]
        resumed = run.resume()
        assert resumed.wait(60).outcome == "compensated"
        keys = [call["key"] for call in fleet.calls(run) + fleet.calls(resumed)]
        assert len(keys) == len(set(keys)) == 4
