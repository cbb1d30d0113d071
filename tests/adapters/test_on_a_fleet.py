import json
from urllib.parse import unquote

import pytest

from support.cli import chordal
from support.documents import config, document, node, tag
from support.fleet import Fleet
from support.remotes import faulty_link, http_server, postgres_server, smtp_server

STEPS = """
import os, signal
from unittest import mock
from chordal import step
from chordal_workers.adapters import file, http, postgres, smtp
from chordal_workers.adapters.file import publication

@step("test.settle")
def settle(ctx):
    paid = http.request(
        ctx, "pay", "POST", "/payments", body={"amount": 5}, resource="bank",
        lookup="/payments/{idempotencyKey}", settle=0.1,
    )
    postgres.execute(ctx, "book", "INSERT INTO books VALUES (:id)", {"id": paid.body["id"]}, resource="books")
    if not os.path.exists("died"):
        open("died", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    file.write(ctx, "receipt", "receipt.json", paid.body, resource="out")

@step("test.export")
def export(ctx):
    def die_once(function, reader):
        def dying(*arguments):
            if not os.path.exists(ctx.run_id):
                open(ctx.run_id, "w").close()
                reader(*arguments)
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments)
        return dying

    def take(part, target):
        link(part, target)
        os.unlink(target)

    link = os.link
    if ctx.config["dies"] == "writing":
        fault = mock.patch.object(publication, "sync_file", die_once(publication.sync_file, lambda _: None))
    else:
        fault = mock.patch("os.link", die_once(link, take))
    with fault:
        file.write(ctx, "export", "export.txt", "total: 5", patience=0.3)

@step("test.tell")
def tell(ctx):
    smtp.send(ctx, "tell", sender="a@x.example", to="b@x.example", subject="Due", text=".", resource="mail")
    paid = http.request(ctx, "pay", "POST", "/payments", body={"amount": 5}, resource="bank")
    file.write(ctx, "receipt", "receipt.json", paid.body, resource="out")
"""
PAY = {"method": "POST", "path": "/payments"}


class Bank:
    """Treats its first POSTs as `faults` say: "drop" the request, "lose" the reply, or answer a status."""

    def __init__(self, *faults, deduplicates=False):
        self.faults, self.deduplicates, self.payments = list(faults), deduplicates, []

    def __call__(self, request):
        if request.method == "GET":
            return (200, {"id": "p1"}) if unquote(request.path.rpartition("/")[2]) in self.payments else 404
        key = request.headers["idempotency-key"]
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, int):
            return fault
        if fault != "drop" and not (self.deduplicates and key in self.payments):
            self.payments.append(key)
        return None if fault else (201, {"id": "p1"})


@pytest.fixture(scope="module")
def database():
    with postgres_server() as server:
        yield server


@pytest.fixture
def books(database):
    with database.connect() as connection:
        connection.execute("DROP TABLE IF EXISTS books; CREATE TABLE books (payment text)")
        yield lambda: connection.execute("SELECT payment FROM books").fetchall()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, database):
    folder = tmp_path_factory.mktemp("fleet")
    (folder / "steps.py").write_text(STEPS)
    with Fleet(folder, steps=[folder / "steps.py"], allow=("*",)) as running:
        running.start_worker(BOOKS_LOGIN=database.password)
        yield running


def resource(id, uri, *children):
    return tag("resource", *children, id=id, type="service", uri=uri)


def books_at(database, port):
    uri = database.uri.replace(str(database.port), str(port))
    return resource("books", uri, tag("credential", ref="BOOKS_LOGIN"))


def run(fleet, impl, resources, *children, retry=""):
    references = [tag("resourceRef", ref=each.split('"')[1]) for each in resources]
    work = node("work", *children, *references, retry, impl=impl)
    return fleet.client.submit(document(work, before=tag("resources", *resources))).wait(timeout=60)


@pytest.mark.parametrize(
    ("contract", "faults", "outcome", "posts", "payments"),
    [
        ({}, ["lose"], "held", 1, 1),
        ({"lookup": "/payments/{idempotencyKey}"}, ["lose"], "succeeded", 1, 1),
        ({"lookup": "/payments/{idempotencyKey}", "patience": 0.5}, ["drop"], "held", 1, 0),
        ({"lookup": "/payments/{idempotencyKey}", "settle": 0.1}, ["drop"], "failed", 1, 0),
        ({"dedupWindow": "PT1H"}, ["lose", 409], "succeeded", 3, 1),
        ({"dedupWindow": "PT1H"}, [422], "held", 1, 0),
        ({"lookup": "/payments/{idempotencyKey}", "settle": 0.1}, [422], "held", 1, 0),
        ({"dedupWindow": "PT1H", "lookup": "/payments/{idempotencyKey}"}, [409], "succeeded", 2, 1),
    ],
)
def test_a_post_is_sent_again_only_as_its_contract_allows(fleet, contract, faults, outcome, posts, payments):
    bank = Bank(*faults, deduplicates="dedupWindow" in contract)
    with http_server(bank) as server:
        status = run(fleet, "chordal.http", [resource("bank", server.url)], config(**PAY, **contract))
    sent = [request for request in server.requests if request.method == "POST"]
    assert (status.outcome, len(sent), len(bank.payments)) == (outcome, posts, payments), status


@pytest.mark.parametrize("fault", ["lose-reply", "cut"])
def test_a_transaction_whose_commit_got_no_answer_happens_once(fleet, database, books, fault):
    insert, retry = config(sql="INSERT INTO books VALUES ('p1')"), tag("retry", maxAttempts=2, backoff="none")
    run(
        fleet, "chordal.postgres", [books_at(database, database.port)], config(sql="SELECT 'makes the table'")
    )
    with faulty_link(database.port, b"COMMIT\0", fault) as link:
        status = run(fleet, "chordal.postgres", [books_at(database, link.port)], insert, retry=retry)
    assert (status.outcome, link.fired.is_set(), books()) == ("succeeded", True, [("p1",)]), status


def test_a_mail_with_no_answer_holds_the_run(fleet):
    with smtp_server() as mailbox:
        mailbox.hang_up_after_storing = True
        relay = resource(
            "mail", f"smtp://127.0.0.1:{mailbox.port}", tag("property", name="tls", value="none")
        )
        text = tag("inputs", tag("input", name="text", value="Paid"))
        status = run(
            fleet, "chordal.smtp", [relay], text, config(**{"from": "a@example.com", "to": "b@example.com"})
        )
    assert (status.outcome, len(mailbox.messages)) == ("held", 1), status


def test_a_step_that_dies_between_its_calls_repeats_none(fleet, database, books, tmp_path):
    bank = Bank("lose")
    with http_server(bank) as server:
        places = [
            resource("bank", server.url),
            books_at(database, database.port),
            resource("out", tmp_path.as_uri()),
        ]
        status = run(fleet, "test.settle", places, retry=tag("retry", maxAttempts=3, backoff="none"))
    assert (status.outcome, len(bank.payments), books()) == ("succeeded", 1, [("p1",)]), status
    assert (fleet.folder / "died").exists()
    assert json.loads((tmp_path / "receipt.json").read_text()) == {"id": "p1"}


@pytest.mark.parametrize(("dies", "outcome"), [("writing", "succeeded"), ("publishing", "held")])
def test_a_file_is_written_again_only_if_no_reader_can_have_had_it(fleet, tmp_path, dies, outcome):
    retry = tag("retry", maxAttempts=3, backoff="none")
    status = run(fleet, "test.export", [resource("out", tmp_path.as_uri())], config(dies=dies), retry=retry)
    assert (status.outcome, (tmp_path / "export.txt").exists()) == (outcome, dies == "writing"), status


def test_a_barred_fence_does_not_stop_a_resume_and_a_fork_repeats_no_transaction(fleet, database, books):
    insert = config(sql="INSERT INTO books VALUES ('p1')")
    run(fleet, "chordal.postgres", [books_at(database, database.port)], config(sql="SELECT 1"))
    with faulty_link(database.port, b"COMMIT\0", "cut") as link:
        first = run(fleet, "chordal.postgres", [books_at(database, link.port)], insert)
        assert (first.outcome, books()) == ("failed", []), first
        first = fleet.client.run(first.run)
        for carry_on in (first.resume, first.fork, first.resume):
            assert (carry_on().wait(60).outcome, books()) == ("succeeded", [("p1",)])
        assert fleet.client.replay(first.id, timeout=60).verdict == "match"
    assert books() == [("p1",)]


def test_a_step_goes_on_after_its_calls_are_resolved_with_only_the_outputs_that_it_reads(fleet, tmp_path):
    bank = Bank("lose")
    with smtp_server() as mailbox, http_server(bank) as server:
        mailbox.hang_up_after_storing = True
        in_the_clear = tag("property", name="tls", value="none")
        relay = resource("mail", f"smtp://127.0.0.1:{mailbox.port}", in_the_clear)
        status = run(
            fleet, "test.tell", [relay, resource("bank", server.url), resource("out", tmp_path.as_uri())]
        )
        for call, outputs in (("tell", []), ("pay", ["--output", 'body={"id": "p1"}'])):
            [held] = chordal("effects", status.run, "--json", fleet=fleet).json
            assert (status.outcome, held["operation"]) == ("held", f"work:call/{call}")
            chordal(
                "resolve", status.run, "work", "--committed", *outputs, "--reason=seen", fleet=fleet, expect=0
            )
            status = fleet.client.run(status.run).wait(60)
    assert (status.outcome, len(mailbox.messages), len(bank.payments)) == ("succeeded", 1, 1), status
    assert json.loads((tmp_path / "receipt.json").read_text()) == {"id": "p1"}
