import pytest

from chaos.families import EXERCISED, Books
from chaos.virtual_soak import explore

PAID = {"run": "f.0", "operation": "pay", "key": "one", "account": "f/ann", "receipt": "r1"}
REFUNDED = {"run": "f.0", "operation": "undo", "key": "two", "refunds": ["r1"], "receipt": "r2"}


def ending(outcome, cleanup="not requested", safe=False, receipts=()):
    cancellation = {"cleanup": {"outcome": cleanup}, "safe_to_rerun": safe}
    outputs = {"receipts": list(receipts)}
    return {"run": "f.1", "outcome": outcome, "errors": [], "outputs": outputs, "cancellation": cancellation}


def test_no_family_pays_or_refunds_twice_or_says_what_is_not_so(tmp_path):
    figures, wrongs = explore(range(40), tmp_path)
    assert wrongs == []
    assert [what for what in (*EXERCISED, "kills", "freezes", "late requests") if not figures[what]] == []


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(2092, id="undone in two attempts"),
        pytest.param(2108, id="asked in two attempts"),
        pytest.param(2437, id="a late probe finds the second attempt's effect"),
    ],
)
def test_nor_does_one_whose_loop_or_subworkflow_is_retried(tmp_path, seed):
    assert explore([seed], tmp_path)[1] == []


def test_a_seed_always_gives_the_same_story(tmp_path):
    assert explore(range(3), tmp_path / "first") == explore(range(3), tmp_path / "second")


@pytest.mark.parametrize(
    ("entries", "status", "wrong"),
    [
        ([PAID, {**PAID, "key": "new", "receipt": "r3"}], ending("cancelled"), "paid ann twice"),
        ([PAID, REFUNDED, {**REFUNDED, "key": "new"}], ending("cancelled"), "refunded r1 twice"),
        ([PAID, REFUNDED, {**PAID, "receipt": "r3"}], ending("cancelled"), "a key that had been used"),
        ([PAID], ending("compensated"), "said compensated"),
        ([PAID], ending("cancelled", cleanup="complete"), "said complete"),
        ([PAID], ending("cancelled", safe=True), "said safe to run again"),
        ([PAID, REFUNDED], ending("succeeded", receipts=["r1"]), "refunded or unknown receipts"),
        ([], ending("succeeded"), "no receipt for ['ann']"),
    ],
)
def test_the_books_show_each_kind_of_wrong(entries, status, wrong):
    books = Books({"ann": True})
    for entry in entries:
        books.enter(entry)
    books.check(status, ["ann"])
    assert [wrong in found for found in books.wrongs] == [True]
