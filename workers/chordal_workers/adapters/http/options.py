"""The HTTP adapter's config, and the contract that it amounts to."""

from datetime import timedelta
from typing import Annotated, Literal

import msgspec

from chordal_shared.model.attempt import Contract
from chordal_workers.adapters.errors import bad_input
from chordal_workers.adapters.options import StepOptions, seconds
from chordal_workers.adapters.templates import placeholders

Method = Literal["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"]
Statuses = Annotated[str, msgspec.Meta(pattern=r"^\s*([2-5]\d\d(\s+|$))*$")]


class HttpOptions(StepOptions, kw_only=True):
    method: Method = "GET"
    path: str = ""
    header: dict[str, str] = {}  # noqa: RUF012
    content_type: str | None = None
    base64: bool = False
    response: Literal["auto", "json", "text", "base64"] = "auto"
    read_only: bool = False
    timeout: timedelta = timedelta(seconds=60)
    max_response_bytes: Annotated[int, msgspec.Meta(gt=0)] = 8 * 2**20
    accept_status: Statuses = ""
    refusal_status: Statuses = ""

    key_header: str = "Idempotency-Key"
    key_quoted: bool = True
    key_field: str | None = None
    dedup_window: timedelta | None = None
    in_flight_status: Statuses = "409"
    mismatch_status: Statuses = "422"

    lookup: str | None = None
    lookup_field: str | None = None
    settle: timedelta | None = None
    patience: timedelta = timedelta(seconds=300)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reads and self.keyed:
            raise bad_input("config 'dedupWindow' and 'lookup' are for requests that write; set 'method'")
        if self.lookup is None:
            if self.settle or self.lookup_field:
                raise bad_input("config 'settle' and 'lookupField' need a 'lookup'")
        elif not placeholders(self.lookup):
            raise bad_input(f"lookup {self.lookup!r} must name this request, as with {{idempotencyKey}}")
        elif self.method in ("PATCH", "DELETE") and self.lookup.strip("/") == self.path.strip("/"):
            raise bad_input(
                f"lookup {self.lookup!r} finds the record whether or not the {self.method} has landed; "
                "it must name the request, as with {idempotencyKey}"
            )
        elif placeholders(self.lookup.partition("?")[2]) and self.lookup_field is None:
            raise bad_input(
                f"lookup {self.lookup!r} is a search, which answers 200 even when it finds nothing; "
                "set 'lookupField' to the field that lists the matches, or to '.' for the whole reply"
            )

    @property
    def reads(self) -> bool:
        return self.read_only or self.method in ("GET", "HEAD", "OPTIONS")

    @property
    def keyed(self) -> bool:
        """Whether the document says that the server keeps track of this request."""
        return self.dedup_window is not None or self.lookup is not None

    @property
    def contract(self) -> Contract:
        by_method = self.reads or self.method in ("PUT", "DELETE")
        return Contract(
            idempotent=by_method or self.dedup_window is not None,
            dedup_window=seconds(self.dedup_window),
            probe=self.lookup is not None,
            settle=seconds(self.settle),
            patience=self.patience.total_seconds(),
        )


def listed(status: int, statuses: Statuses) -> bool:
    return str(status) in statuses.split()
