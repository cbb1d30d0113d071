"""The PostgreSQL adapter's config."""

from datetime import timedelta
from typing import Annotated, Literal

import msgspec

from chordal_shared.model.attempt import Contract
from chordal_shared.model.plan import Node
from chordal_workers.adapters.options import StepOptions
from chordal_workers.adapters.postgres.statements import parse


class PostgresOptions(StepOptions, kw_only=True):
    sql: str
    read_only: bool = False
    isolation: Literal["read committed", "repeatable read", "serializable"] | None = None
    receipts: Annotated[str, msgspec.Meta(pattern=r"^\w+(\.\w+)?$")] = "chordal_receipts"
    max_rows: Annotated[int, msgspec.Meta(gt=0)] = 10_000
    idle_timeout: timedelta = timedelta(seconds=30)
    lock_timeout: timedelta = timedelta(seconds=5)
    patience: timedelta = timedelta(seconds=300)

    @property
    def contract(self) -> Contract:
        if self.read_only:
            return Contract()
        # Idempotent, because a second attempt finds the first one's receipt and runs nothing.
        return Contract(probe=True, fences=True, transactional=True, patience=self.patience.total_seconds())

    def check(self, node: Node) -> None:
        parse(self.sql)
