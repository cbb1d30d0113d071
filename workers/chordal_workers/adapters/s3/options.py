"""The S3 adapter's config."""

from datetime import timedelta

from chordal_shared.model.attempt import Contract
from chordal_workers.adapters.options import Options


class S3Options(Options, kw_only=True):
    path: str
    content_type: str | None = None
    base64: bool = False
    timeout: timedelta = timedelta(seconds=60)
    settle: timedelta | None = None
    patience: timedelta = timedelta(seconds=300)

    @property
    def contract(self) -> Contract:
        # The ledger is the fence: the probe says Absent only if no attempt has sent its PUT, or still can.
        patience = max(self.patience, self.settle or self.patience)
        return Contract(probe=True, fences=True, patience=patience.total_seconds())
