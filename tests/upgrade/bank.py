"""A bank over HTTP that outlives the upgrade. It books every request, whatever its key."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

from support.servers import HttpServer


class Bank(HttpServer):
    """Takes `POST /DESK` and `GET /DESK/KEY`.

    The desk `verbatim` files a payment under the key's header as it came, and the others take its quotes off.
    The desk `deduplicating` ignores a header that it has seen.
    """

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Teller)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.script = dict(script)
        """What becomes of a run's operation: `decline`, `hang`, `book and hang` or `book and hang up`."""
        self.payments, self.hanging, self.closed = [], [], threading.Event()

    def server_close(self):
        self.closed.set()
        super().server_close()

    def keys_of(self, first_run):
        """The key of each payment in a family, whose later runs are named `FIRST+MORE`."""
        return sorted(p["key"].strip('"') for p in self.payments if p["run"].partition("+")[0] == first_run)

    def find(self, desk, key):
        filed = (lambda sent: sent) if desk == "verbatim" else (lambda sent: sent.strip('"'))
        return next((payment for payment in self.payments if filed(payment["key"]) == key), None)


class _Teller(BaseHTTPRequestHandler):
    def do_POST(self):
        bank, key = self.server, self.headers["Idempotency-Key"]
        payment = {**json.loads(self.rfile.read(int(self.headers["Content-Length"]))), "key": key}
        fate = bank.script.pop((payment["run"], payment["operation"]), "book")
        is_repeat = self.path == "/deduplicating" and any(p["key"] == key for p in bank.payments)
        if fate.startswith("book") and not is_repeat:
            bank.payments.append(payment)
        if fate.endswith("hang"):
            bank.hanging.append(payment)
            bank.closed.wait()
        elif fate != "book and hang up":
            self._answer(402 if fate == "decline" else 200, payment)

    def do_GET(self):
        _, desk, key = self.path.split("/")
        payment = self.server.find(desk, unquote(key))
        self._answer(200 if payment else 404, payment or {})

    def _answer(self, status, payment):
        body = json.dumps({"receipt": payment.get("operation")}).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
