import datetime
import os
import random
import secrets
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from chordal_shared.errors import StepError
from chordal_shared.steps.definition import step
from chordal_shared.steps.resources import ResolvedResource
from chordal_workers.adapters import postgres
from chordal_workers.adapters.postgres.connection import parameters_of
from chordal_workers.adapters.postgres.statements import parse
from support.operations import Operation, refusal
from support.performing import Bench, outputs_of
from support.remotes import certificate, closed_port, faulty_link, postgres_server
from support.servers import wait_until

PAY = "INSERT INTO payments (payee, amount) VALUES (:payee, :amount) RETURNING payee, amount"
ANN = {"payee": "Ann", "amount": 5}
PAID = {"rowCount": 1, "rows": [{"payee": "Ann", "amount": "5.00"}]}
COMMIT = b"COMMIT\0"


@pytest.fixture(scope="module")
def server():
    with postgres_server() as running:
        yield running


@pytest.fixture
def db(server):
    with server.connect() as connection:
        connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        connection.execute("CREATE TABLE payments (payee text, amount numeric(30, 2) CHECK (amount > 0))")
        connection.execute("CREATE TABLE seats (number int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
        yield connection


@pytest.fixture
def operation(server, db):
    def make(sql=PAY, inputs=ANN, *, port=server.port, config=None, **options):
        uri = server.uri.replace(str(server.port), str(port))
        options.setdefault("credential", server.password)
        return Operation(postgres.postgres_step, uri, {"sql": sql, **(config or {})}, inputs, **options)

    return make


def payees(db):
    return [payee for (payee,) in db.execute("SELECT payee FROM payments ORDER BY 1")]


def test_a_second_attempt_replays_the_receipt(server, db, operation):
    pay = operation()
    assert (pay.contract.guarantee, pay.contract.fences) == ("exactly-once", True)
    first = pay.attempt(1)
    assert outputs_of(first) == outputs_of(pay.attempt(2)) == outputs_of(pay.probe(2)) == PAID
    assert payees(db) == ["Ann"]
    assert first.facts["target"] == pay.target == server.uri


def test_a_probe_bars_its_fence_and_all_lower_ones(db, operation):
    pay = operation()
    assert [pay.probe(2).ending, pay.probe(1).ending] == ["absent", "absent"]
    assert "barred" in refusal(pay.attempt(1)) and "barred" in refusal(pay.attempt(2))
    assert payees(db) == []
    assert outputs_of(pay.attempt(3)) == PAID


@pytest.mark.parametrize(("fault", "verdict", "rows"), [("lose-reply", "committed", 1), ("cut", "absent", 0)])
def test_the_probe_settles_a_commit_that_got_no_answer(server, db, operation, fault, verdict, rows):
    operation(seed="makes the table").probe()
    with faulty_link(server.port, COMMIT, fault) as link:
        assert operation(port=link.port).attempt().ending == "raised"
    assert (operation().probe().ending, len(payees(db))) == (verdict, rows)
    assert outputs_of(operation().attempt(2)) == PAID
    assert payees(db) == ["Ann"]


def test_a_link_lost_before_the_commit_did_nothing(server, db, operation):
    with faulty_link(server.port, b"INTO payments", "lose-reply") as link:
        report = operation(port=link.port).attempt()
    assert (report.ending, report.failure.error_class, payees(db)) == ("declined", "unavailable", [])


def test_an_open_transaction_is_not_mistaken_for_absence(server, db, operation):
    pay = operation(config={"lockTimeout": "0.1"})
    pay.probe(0)
    with ThreadPoolExecutor() as pool, faulty_link(server.port, COMMIT, "stall") as link:
        frozen = pool.submit(operation(port=link.port).run_bare)
        assert link.fired.wait(30)
        assert pay.probe().ending == "indeterminate"
        link.release.set()
        assert frozen.result() == PAID
    assert (pay.probe().ending, payees(db)) == ("committed", ["Ann"])


@pytest.mark.parametrize("frozen_at", [b"BEGIN \0", b"INTO payments", COMMIT])
def test_a_frozen_attempt_cannot_land_after_the_probe_said_absent(server, db, operation, frozen_at):
    pay = operation(config={"lockTimeout": "30"})
    pay.probe(0)
    with ThreadPoolExecutor() as pool, faulty_link(server.port, frozen_at, "stall") as link:
        frozen = pool.submit(operation(port=link.port, config={"idleTimeout": "1"}).run_bare)
        assert link.fired.wait(30)
        assert pay.probe(1).ending == "absent"
        link.release.set()
        assert frozen.exception() is not None
    assert payees(db) == []
    assert outputs_of(pay.attempt(2)) == PAID


def test_racing_attempts_pay_once_and_share_the_making_of_the_table(db, operation):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(operation().run_bare, range(1, 9))) == [PAID] * 8
    assert payees(db) == ["Ann"]


def test_another_request_under_the_same_key_conflicts(db, operation):
    operation().attempt()
    other = operation(inputs={**ANN, "amount": 6})
    assert (other.attempt(2).ending, other.probe(2).ending, payees(db)) == ("raised", "conflicting", ["Ann"])


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("INSERT INTO payments VALUES ('Bob', -1)", "23514"),
        ("INSERT INTO seats VALUES (1), (1)", "23505"),
        ("COMMIT", "COMMIT is not allowed"),
        ("/* a /* b */ c */ eNd", "END is not allowed"),
        ("-- note\rcommit and chain", "COMMIT is not allowed"),
        ("PREPARE TRANSACTION 'x'", "PREPARE is not allowed"),
        ("ROLLBACK; SELECT 1", "ROLLBACK is not allowed"),
        ("DO $$ BEGIN COMMIT; END $$", "2D000"),
        (r"SET standard_conforming_strings = off; SELECT '\''; COMMIT; SELECT '\''", "multiple commands"),
        ("DELETE FROM payments -- old ones WHERE amount > 9", "runs to the end"),
        ("DELETE FROM chordal_receipts", "their own receipt"),
        ("SELECT 'open", "never closed"),
        ("SELECT $1", "name an input"),
        ("SELECT :nobody", ":nobody"),
        ("SELECT 1 AS a, 2 AS a", "two columns"),
        ("SELECT generate_series(1, 10001)", "maxRows"),
    ],
)
def test_the_statements_take_effect_together_or_not_at_all(db, operation, rest, words):
    pay = operation(f"{PAY}; {rest}")
    assert words in refusal(pay.attempt())
    assert (payees(db), pay.probe().ending) == ([], "absent")


def test_a_result_that_does_not_fit_its_port_is_rolled_back(db, operation):
    assert "rows" in refusal(operation(outputs={"rows": "string"}).attempt())
    assert payees(db) == []


def test_the_receipt_survives_a_change_of_search_path(db, operation):
    pay = operation(f"{PAY}; SET search_path = pg_catalog")
    assert (pay.attempt().ending, pay.probe().ending) == ("returned", "committed")


def test_values_and_quoted_text_are_never_read_as_sql(db, operation):
    rng = random.Random(4)
    pieces = ["'", '"', ";", "--", "/*", "*/", "$$", ":payee", "%s", "%", "\\", "\n", "日", "$1", " COMMIT "]
    texts = ["".join(rng.choices(pieces, k=6)) for _ in range(40)]
    columns = []
    for number, text in enumerate(texts):
        plain = text.replace("'", "''")
        escaped = text.replace("\\", "\\\\").replace("'", "\\'")
        columns.append(f"ARRAY[:v{number}::text, '{plain}', E'{escaped}', $q${text}$q$] AS c{number}")
    inputs = {f"v{number}": text for number, text in enumerate(texts)}
    (row,) = outputs_of(operation("SELECT " + ", ".join(columns), inputs).attempt())["rows"]
    assert list(row.values()) == [[text] * 4 for text in texts]


def test_casts_and_slices_are_not_parameters():
    assert parse("SELECT a[1:n], :x::int, :y, :x;;") == [("SELECT a[1:n], $1::int, $2, $1", ("x", "y"))]


def test_results_keep_every_digit(operation):
    sql = """SELECT 12345678901234567890.10 AS n, 'NaN'::float8 AS f, '\\x00ff'::bytea AS b, :list AS j,
        ARRAY[1.10] AS a, date '2027-01-02' AS d, timestamp '2027-01-02 03:04' AS t, NULL AS z, true AS y"""
    (row,) = outputs_of(operation(sql, {"list": []}, config={"readOnly": "true"}).attempt())["rows"]
    assert list(row.values()) == [
        *("12345678901234567890.10", "NaN", "\\x00ff", [], ["1.10"]),
        *("2027-01-02", "2027-01-02T03:04:00", None, True),
    ]


def test_read_only_is_enforced_and_leaves_no_receipt(db, operation):
    pay = operation(config={"readOnly": "true"})
    assert not pay.contract.guarded
    assert "25006" in refusal(pay.attempt())
    assert db.execute("SELECT to_regclass('chordal_receipts')").fetchone() == (None,)


def test_a_server_that_has_become_read_only_is_unavailable_but_a_write_in_a_read_is_a_mistake(
    server, operation
):
    standby = server.uri + "?options=-cdefault_transaction_read_only%3Don"
    failed_over = Operation(postgres.postgres_step, standby, {"sql": PAY}, ANN, credential=server.password)
    reports = [failed_over.attempt(), operation(config={"readOnly": "true"}).attempt()]
    assert all("25006" in refusal(report) for report in reports)
    assert [report.failure.error_class for report in reports] == ["unavailable", "invalid_input"]


def test_a_connection_that_is_turned_down_is_classed_by_its_cause(server):
    def error_class(uri, credential):
        return (
            Operation(postgres.postgres_step, uri, {"sql": "SELECT 1"}, credential=credential)
            .attempt()
            .failure.error_class
        )

    assert error_class(server.uri + "-not", server.password) == "not_found"
    assert error_class(server.uri, None) == "unauthorized"


def test_a_server_on_another_host_must_prove_who_it_is(server, db, tmp_path, monkeypatch):
    def attempt(host="db.example", query="", **properties):
        uri = server.uri.replace("127.0.0.1", host) + query
        config = {"sql": "SELECT 1", "readOnly": "true"}
        return Operation(
            postgres.postgres_step, uri, config, credential=server.password, properties=properties
        ).attempt()

    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **more: look_up("127.0.0.1", *rest, **more))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "does not support SSL" in refusal(attempt())
    assert [attempt("localhost").ending, attempt(query="?sslmode=disable").ending] == ["returned"] * 2

    ca_file = certificate(tmp_path, "db.example").ca_file
    for source, name in ((ca_file, "server.crt"), (tmp_path / "key.pem", "server.key")):
        copy = shutil.copy(source, f"{server.folder}/data/{name}")
        os.chmod(copy, 0o600)
        os.chown(copy, os.stat(server.folder).st_uid, -1)
    db.execute("ALTER SYSTEM SET ssl = on")
    db.execute("SELECT pg_reload_conf()")
    try:
        wait_until(lambda: attempt(query="?sslmode=require").ending == "returned", "TLS to be on")
        assert "certificate verify failed" in refusal(attempt())
        assert "does not match host name" in refusal(attempt("other.example", caFile=ca_file))
        assert attempt(caFile=ca_file).ending == attempt(query=f"?sslrootcert={ca_file}").ending == "returned"
        monkeypatch.setenv("SSL_CERT_FILE", ca_file)
        assert attempt().ending == "returned"
    finally:
        db.execute("ALTER SYSTEM SET ssl = off")
        db.execute("SELECT pg_reload_conf()")
        wait_until(lambda: "does not support SSL" in repr(attempt()), "TLS to be off")


@pytest.mark.parametrize(
    ("place", "variables", "mode"),
    [
        ("host=db.example", {}, "verify-full"),
        ("host=localhost,db.example", {}, "verify-full"),
        ("host=localhost hostaddr=192.0.2.7", {}, "verify-full"),
        ("service=books", {}, "verify-full"),
        ("dbname=books", {"PGHOST": "db.example"}, "verify-full"),
        ("host=db.example", {"PGSSLMODE": "require"}, None),
        ("host=db.example sslmode=prefer", {}, "prefer"),
        ("host=::1,/run/postgresql", {}, None),
        ("dbname=books", {}, None),
    ],
)
def test_only_this_host_or_a_stated_mode_goes_unverified(monkeypatch, place, variables, mode):
    monkeypatch.setattr(os, "environ", variables)
    assert parameters_of(ResolvedResource(credential=place)).get("sslmode") == mode


def test_a_uri_may_list_several_hosts(server, db):
    with closed_port() as port:
        uri = server.uri.replace("@", f"@127.0.0.1:{port},") + "?target_session_attrs=read-write"
        pay = Operation(postgres.postgres_step, uri, {"sql": PAY}, ANN, credential=server.password)
        assert outputs_of(pay.attempt()) == PAID


def test_failures_to_connect_are_classed_and_show_no_password(server, operation):
    wrong = secrets.token_hex(6)
    assert operation(credential=wrong).attempt().failure.error_class == "unauthorized"
    with closed_port() as port:
        assert operation(port=port).attempt().failure.error_class == "unavailable"
        assert operation(port=port).probe().ending == "indeterminate"
    report = operation(credential=server.uri.replace("@", f":{wrong}%zz@")).attempt()
    assert "not a connection string" in refusal(report) and wrong not in repr(report)


def test_a_step_can_run_a_transaction_with_a_connection_string_as_its_credential(server, db):
    @step("test.book")
    def book(ctx):
        with pytest.raises(StepError):
            postgres.execute(ctx, "bad", PAY, {"payee": "Bob", "amount": -1})
        paid = postgres.execute(ctx, "pay", PAY + " -- why", {"payee": "Ann", "amount": Decimal("0.10")})
        values = {"data": b"\x00\xff", "day": datetime.date(2027, 1, 2)}
        read = postgres.execute(ctx, "read", "SELECT length(:data::bytea) AS n, :day::date + 1 AS d", values)
        return {"rows": paid.rows + read.rows}

    booking = Operation(book, None, {}, credential=server.uri.replace("@", f":{server.password}@"))
    expected = {"rows": [{"payee": "Ann", "amount": "0.10"}, {"n": 2, "d": "2027-01-03"}]}
    assert outputs_of(booking.attempt(1)) == outputs_of(booking.attempt(2)) == expected
    assert payees(db) == ["Ann"]


def test_attempts_share_a_connection_but_nothing_of_its_session(db, operation):
    leave = "SET search_path = ''; CREATE TEMP TABLE mine ();"
    leave += "SELECT pg_advisory_lock(1), pg_backend_pid()"
    look = "SELECT pg_backend_pid(), to_regclass('mine') AS mine, count(*) AS paid FROM payments"
    (first,) = outputs_of(operation(leave, {}).attempt())["rows"]
    assert db.execute("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'").fetchone() == (0,)
    (second,) = outputs_of(operation(look, {}, config={"readOnly": "true"}).attempt())["rows"]
    # The first may have reached the end of its life.
    (third,) = outputs_of(operation(look, {}, config={"readOnly": "true"}).attempt())["rows"]
    assert second["pg_backend_pid"] in (first["pg_backend_pid"], third["pg_backend_pid"])
    assert (second["mine"], second["paid"]) == (None, 0)
    assert "authentication" in refusal(operation(credential="another word").attempt())
    db.execute("SELECT pg_terminate_backend(%s, 5000)", [third["pg_backend_pid"]])
    assert outputs_of(operation(seed="other").attempt()) == PAID


def test_attempts_overlap_on_a_bounded_number_of_connections(operation):
    sql, few = "SELECT pg_backend_pid() AS pid, pg_sleep(0.05)", {"maxConnections": "3"}
    ask = operation(sql, {}, config={"readOnly": "true"}, properties=few)
    with ThreadPoolExecutor(12) as threads:
        assert len(set(threads.map(lambda _: ask.run_bare()["rows"][0]["pid"], range(12)))) == 3


def test_an_interruption_cancels_the_statement(server, db, operation, monkeypatch):
    monkeypatch.setenv("REMOTE_LOGIN", server.password)
    bench, invocation = Bench(), operation("SELECT pg_sleep(600)", {}).call
    sleeping = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    report = bench.start(invocation)
    wait_until(lambda: db.execute(sleeping).fetchone(), "the statement to begin")
    bench.runner.interrupt(invocation)
    assert report.result(10).ending == "interrupted"
    wait_until(lambda: not db.execute(sleeping).fetchone(), "the statement to end")
