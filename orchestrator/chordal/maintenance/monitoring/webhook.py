"""Tells a URL when a run needs a person, fails, or ends with failed items."""

import html
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from chordal.history.listing import describe_runs
from chordal.maintenance.monitoring.relay import Relay, TryLater, refusal
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.streams import StreamEntry
from chordal_shared.proxies import proxy_for

if TYPE_CHECKING:
    import httpx

_SENTENCES = {
    "held": "has an effect that waits for a person",
    "escalated": "has an approval that nobody has answered yet",
    "out_of_budget": "has spent its budget",
    "failed": "failed",
    "compensated": "failed, and what it did was undone",
    "failed_items": "ended with {failed_items:,} of its items failed",
    "schedule-refused": "was due on its schedule, and was refused",
    "schedule-skipped": "was skipped, because its schedule's run before had not ended",
    "schedule-missed": "was due on its schedule, and was missed",
    "conflict": "has an effect that may have happened twice",
}


class Webhook(Relay):
    def __init__(self, ledger: Ledger, url: str) -> None:
        super().__init__(ledger, "webhook")
        self._url = url

    @cached_property
    def _http(self) -> "httpx.Client":
        import httpx

        headers, proxy = {"User-Agent": "chordal"}, proxy_for(self._url)
        # The transport still reads SSL_CERT_FILE, while the client leaves NO_PROXY alone.
        return httpx.Client(timeout=self.timeout, headers=headers, transport=httpx.HTTPTransport(proxy=proxy))

    def deliver(self, entry: StreamEntry) -> None:
        import httpx

        body = self._body(entry)
        headers = {"Idempotency-Key": body["id"]}
        try:
            with self._http.stream("POST", self._url, json=body, headers=headers) as reply:
                status = reply.status_code
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, ImportError) as error:
            raise TryLater(type(error).__name__) from None
        if not 200 <= status < 300:
            raise refusal(status)

    def _body(self, entry: StreamEntry) -> dict[str, Any]:
        kind, run, operation = (entry.fields[name] for name in ("kind", "run", "operation"))
        listed = next(describe_runs(self._ledger, {run: 0.0}), None)
        counts = {kind: listed.failed_items if listed else 0} if kind == "failed_items" else {}
        where = f" (at {operation})" if operation else ""
        sentence = f"Run {run} {_SENTENCES.get(kind, kind).format_map(counts)}{where}."
        return {
            "id": f"{self._ledger.fleet_id}-{entry.id}",
            "event": kind,
            "namespace": self._ledger.settings.namespace,
            "workflow": listed.workflow if listed else entry.fields.get("workflow", ""),
            "run": run,
            "operation": operation,
            **counts,
            "time": datetime.fromtimestamp(entry.time, UTC).isoformat(timespec="milliseconds"),
            # Chat services show this field, and read mentions and links in angle brackets.
            "text": html.escape(sentence, quote=False),
        }
