"""A payout from a spreadsheet meets 429s and a killed worker, is exported, and is mended in a fork."""

import csv
import io
import json
import random
from collections import defaultdict
from decimal import Decimal

import pytest

from support import payout_flow
from support.cli import chordal
from support.fleet import Fleet
from support.payout_flow import Payout, Receipt, payouts
from support.servers import wait_until


def row(number):
    return {
        "seller": f"Žofie/{number}",
        "account": f"account {number % 25}",
        "iban": "=HYPERLINK(0)" if number % 20 == 7 else f"DE{number}",
        "amount": f"{number}.00",
    }


def save(sheet, rows):
    with sheet.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(sheet)


def sellers_by_account(rows):
    sellers = defaultdict(list)
    for each in rows:
        sellers[each["account"]].append(each["seller"])
    return sellers


@pytest.mark.parametrize("size", [60, pytest.param(3000, marks=pytest.mark.long)])
def test_a_fork_pays_exactly_those_whom_a_troubled_payout_left_unpaid(tmp_path, size):
    rows = [row(number) for number in range(size)]
    rows[size // 2]["iban"] = "DE-silent"
    good, bad = (
        [each for each in rows if each["iban"].startswith("DE") is is_good] for is_good in (True, False)
    )
    (bank := tmp_path / "bank").mkdir()

    def payments():
        return [json.loads(line) for line in (bank / "payments").read_text().splitlines()]

    with Fleet(tmp_path, steps=[payout_flow.__file__], store=str(tmp_path / "store")) as fleet:
        doomed = fleet.start_worker(slots=3)
        run = fleet.client.submit(payouts, {"sheet": save(tmp_path / "may.csv", rows), "bank": str(bank)})
        wait_until((bank / "silent").exists, timeout=120)
        assert run.items("pay")[size // 2].state == "RUNNING"
        doomed.kill()
        fleet.start_worker(slots=3)

        assert run.result(timeout=200) == sum(Decimal(each["amount"]) for each in good)
        assert sellers_by_account(payments()) == sellers_by_account(good)
        first = run.items("pay")[0]
        assert (type(first.item), type(first.value)) == (Payout, Receipt)

        exported = chordal("items", run.id, "pay", "--csv", fleet=fleet, expect=0).out
        table = list(csv.DictReader(io.StringIO(exported.removeprefix("\ufeff"))))
        assert [line["key"] for line in table] == [each["seller"] for each in rows]
        assert {line["value.number"] for line in table} == {"", *(each["key"] for each in payments())}
        assert {line["error"] for line in table} == {"", "'=HYPERLINK(0) is not an IBAN"}
        failed = chordal("items", run.id, "pay", "--failed", "--json", fleet=fleet, expect=0).json
        assert [item["key"] for item in failed] == [each["seller"] for each in bad]

        unpaid = [{**each, "iban": "DE0"} for each in bad] + [row(size + 1), row(size + 3)]
        mended = random.Random(1).sample(good + unpaid, size + 2)
        fork = run.fork(payouts, {"sheet": save(tmp_path / "mended.csv", mended)})

        assert fork.result(timeout=200) == sum(Decimal(each["amount"]) for each in mended)
        in_order = [each for each in mended if each in unpaid]
        assert sellers_by_account(payments()[len(good) :]) == sellers_by_account(in_order)
        assert fork.verify().intact
        assert len(fork.items("pay")) == size + 2
