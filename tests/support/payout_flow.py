"""A nightly payout, as a team would write it, against a bank that is a journal in the folder."""

import csv
import json
import time
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel

from chordal import Absent, Committed, Context, Item, StepError, step, workflow


class Payout(BaseModel):
    seller: str
    account: str
    iban: str
    amount: Decimal


class Receipt(BaseModel):
    number: str
    amount: Decimal


@step
def load(sheet: str) -> list[Payout]:
    with open(sheet, encoding="utf-8-sig", newline="") as file:
        return [Payout(**row) for row in csv.DictReader(file)]


@step(idempotent=False, retry=3)
def pay(ctx: Context, payout: Payout, bank: str) -> Receipt:
    if payout.amount % 10 == 3 and ctx.attempt == 1:
        raise StepError("429 Too Many Requests", error_class="rate_limit", retry_after=0.05)
    if not payout.iban.startswith("DE"):
        raise StepError(f"{payout.iban} is not an IBAN", error_class="invalid_input")
    with Path(bank, "payments").open("a") as journal:
        journal.write(json.dumps({"key": ctx.idempotency_key, **payout.model_dump(mode="json")}) + "\n")
    if payout.iban == "DE-silent":
        Path(bank, "silent").touch()
        time.sleep(600)
    return Receipt(number=ctx.idempotency_key, amount=payout.amount)


@pay.probe(settle=0)
def find(ctx: Context, payout: Payout, bank: str):
    if ctx.idempotency_key in Path(bank, "payments").read_text():
        return Committed(Receipt(number=ctx.idempotency_key, amount=payout.amount))
    return Absent()


@step
def total(results: list[Item[Payout, Receipt]]) -> Decimal:
    return sum((result.value.amount for result in results if result.value), Decimal(0))


@workflow
def payouts(sheet: str, bank: str) -> Decimal:
    rows = load(sheet)
    return total(
        pay.try_map(rows, bank=bank, key="seller", ordered_by="account", concurrency=20, max_failures="10%")
    )
