"""Pays each seller what they are owed for a day. BANK_URL names the bank."""

import os
import random
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import cache

import httpx

from chordal import Absent, Committed, Context, StepError, length, step, workflow

SELLERS = 200


@dataclass
class Debt:
    seller: str
    amount: Decimal


@workflow
def payouts(day: date) -> int:
    receipts = pay.map(owed(day), key="seller", concurrency=16)
    return length(receipts)


@step
def owed(day: date) -> list[Debt]:
    sales = random.Random(day.toordinal())
    return [Debt(f"seller-{n:03}", Decimal(sales.randrange(500, 90_000)) / 100) for n in range(SELLERS)]


@step(idempotent=False, retry=3)
def pay(ctx: Context, debt: Debt) -> str:
    payment = {"reference": ctx.idempotency_key, "to": debt.seller, "amount": str(debt.amount)}
    try:
        reply = bank().post("/payments", json=payment)
    except httpx.ConnectError as error:
        # StepError says that nothing was sent, so it is retried. After any other error, the probe finds out.
        raise StepError(f"the bank cannot be reached: {error}", error_class="transient") from error
    return reply.raise_for_status().json()["id"]


# The bank books a request within a second of receiving it, or never.
@pay.probe(settle=1)
def find_payment(ctx: Context) -> Committed | Absent:
    found = bank().get("/payments", params={"reference": ctx.idempotency_key}).raise_for_status().json()
    return Committed(found[0]["id"]) if found else Absent()


@cache
def bank() -> httpx.Client:
    if "BANK_URL" not in os.environ:
        raise StepError("BANK_URL is not set; bank.py prints its value", error_class="invalid_input")
    return httpx.Client(base_url=os.environ["BANK_URL"], timeout=30, trust_env=False)
