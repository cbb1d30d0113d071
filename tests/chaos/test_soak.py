import pytest

from chaos.soak import soak, soak_rich_workflows


@pytest.mark.long
@pytest.mark.timeout(400)
def test_a_short_soak_with_every_kind_of_fault_accounts_for_every_payment(tmp_path):
    figures, wrongs = soak(tmp_path, count=1600, faults=19, seed=1)
    assert wrongs == []
    assert (figures["paid once"] + figures["reported as not paid"], figures["faults"]) == (1600, 19)
    assert figures["Committed verdicts"] and figures["final Absent verdicts"]


@pytest.mark.long
@pytest.mark.timeout(400)
def test_a_short_soak_with_200_payments_in_flight_in_each_process_accounts_for_every_one(tmp_path):
    figures, wrongs = soak(tmp_path, count=6000, faults=19, seed=1, overlapping=True)
    assert wrongs == []
    assert (figures["paid once"] + figures["reported as not paid"], figures["faults"]) == (6000, 19)
    assert figures["in flight in one process"] >= 200


@pytest.mark.timeout(400)
def test_a_short_soak_of_steered_rich_workflows_agrees_with_the_bank(tmp_path):
    figures, wrongs = soak_rich_workflows(tmp_path, faults=5, seed=1)
    assert wrongs == []
    assert figures["faults"] == 5
    assert all(figures[what] for what in ("payments", "refunds", "compensate", "resume", "fork"))
