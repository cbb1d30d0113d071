import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from chordal_shared.steps.definition import step
from chordal_workers.adapters import s3
from support.operations import Operation, refusal
from support.performing import outputs_of
from support.remotes import certificate, closed_port, faulty_link, http_server, s3_server

TEXT = "total: 5"


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with s3_server() as running:
            yield running


@pytest.fixture
def prefix():
    return secrets.token_hex(4)


@pytest.fixture
def operation(server, prefix):
    def make(port=server.port, *, step=s3.s3_step, scheme="http", seed="seed", credential=None, **inputs):
        return Operation(
            step,
            f"s3://{server.bucket}/{prefix}",
            {"path": "{name}.txt"},
            {"name": "a", "content": TEXT, **inputs} if step is s3.s3_step else {},
            credential=credential or server.credential,
            properties={"endpoint": f"{scheme}://127.0.0.1:{port}"},
            seed=seed,
        )

    return make


@pytest.fixture
def stored(server, prefix):
    return lambda name="a": server.client.get_object(Bucket=server.bucket, Key=f"{prefix}/{name}.txt")[
        "Body"
    ].read()


@pytest.mark.parametrize("name", ["a", "naïve 日 +%2F?#"])
def test_our_own_earlier_write_is_recognised(operation, stored, prefix, name):
    write = operation(name=name)
    assert (write.contract.guarantee, write.probe().ending) == ("reconciled", "absent")
    first = outputs_of(write.attempt(1))
    assert first == outputs_of(write.attempt(2)) == outputs_of(write.probe(2))
    assert first["uri"] == write.target == f"s3://reports/{prefix}/{name}.txt"
    assert stored(name) == TEXT.encode()


@pytest.mark.parametrize("theirs", [{"seed": "someone else"}, {"content": "other"}])
def test_any_other_write_is_left_alone(operation, stored, theirs):
    operation(**theirs).attempt()
    assert "did not write" in refusal(operation().attempt())
    assert operation().probe().ending == "conflicting"
    assert stored().decode() == theirs.get("content", TEXT)


@pytest.mark.parametrize(
    ("at", "fault", "ending", "verdict"),
    [
        (TEXT.encode(), "lose-reply", "raised", "committed"),
        (TEXT.encode(), "cut", "raised", "indeterminate"),
        (b"HEAD /", "cut", "declined", "absent"),
    ],
)
def test_the_probe_says_absent_only_if_no_put_was_sent(server, operation, at, fault, ending, verdict):
    with faulty_link(server.port, at, fault) as link:
        write = operation(link.port)
        assert (write.attempt().ending, write.probe().ending) == (ending, verdict)


def test_an_object_that_its_reader_took_away_is_not_called_absent(server, operation, prefix):
    with faulty_link(server.port, TEXT.encode(), "lose-reply") as link:
        write = operation(link.port)
        assert write.attempt().ending == "raised"
        server.client.delete_object(Bucket=server.bucket, Key=f"{prefix}/a.txt")
        assert write.probe().ending == "indeterminate"


def test_a_store_that_ignores_conditions_loses_no_object(operation):
    with http_server(lambda request: (200, b"", {"etag": '"theirs"'})) as careless:
        assert "did not write" in refusal(operation(careless.port).attempt())
    assert [request.method for request in careless.requests] == ["HEAD"]


def test_a_frozen_attempt_cannot_overwrite_a_later_version(server, operation, stored):
    with ThreadPoolExecutor() as pool, faulty_link(server.port, b"PUT /", "stall") as link:
        frozen = pool.submit(operation(link.port).run_bare)
        assert link.fired.wait(30)
        etag = outputs_of(operation().attempt(2))["etag"]
        assert operation(seed="next", content="newer", ifMatch=etag).attempt().ending == "returned"
        link.release.set()
        assert "did not write" in str(frozen.exception())
    assert stored() == b"newer"


def test_a_replacement_needs_the_current_etag(operation, stored):
    etag = outputs_of(operation().attempt())["etag"]
    ours, theirs = (operation(seed=who, content=who, ifMatch=etag) for who in ("ours", "theirs"))
    assert ours.probe().ending == "absent"
    assert outputs_of(ours.attempt(2)) == outputs_of(ours.attempt(3))
    assert (theirs.attempt().ending, theirs.probe().ending, stored()) == ("declined", "conflicting", b"ours")
    assert "one ETag" in refusal(operation(ifMatch="*").attempt())


def test_of_racing_writers_one_wins(operation, stored):
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(operation(seed=who, content=who).run_bare) for who in "abcd"]
    winners = [who for who, future in zip("abcd", futures, strict=True) if future.exception() is None]
    assert winners == [stored().decode()]


def test_a_put_that_was_refused_or_never_sent_did_nothing(server, operation, tmp_path):
    wrong = operation(credential=server.credential + "0")
    assert (wrong.attempt().failure.error_class, wrong.probe().ending) == ("unauthorized", "indeterminate")
    assert "KEY_ID:SECRET" in refusal(operation(credential=secrets.token_hex(8)).attempt())
    with closed_port() as port:
        assert "was not sent" in refusal(operation(port).attempt())
    with http_server(lambda request: 200, certificate(tmp_path).context) as untrusted:
        assert "was not sent" in refusal(operation(untrusted.port, scheme="https").attempt())
    assert operation().probe().ending == "absent"


@pytest.mark.parametrize(
    ("status", "code", "ending", "error_class"),
    [
        (409, "Busy", "raised", "transient"),
        (500, "InternalError", "raised", "transient"),
        (503, "ServiceUnavailable", "raised", "transient"),
        (409, "ConditionalRequestConflict", "declined", "transient"),
        (503, "SlowDown", "declined", "rate_limit"),
        (400, "RequestTimeout", "declined", "timeout"),
        (400, "ExpiredToken", "declined", "unauthorized"),
        (501, "NotImplemented", "declined", "invalid_input"),
    ],
)
def test_an_error_proves_only_what_it_can_and_is_not_retried_here(
    operation, status, code, ending, error_class
):
    error = status, f"<Error><Code>{code}</Code></Error>".encode()
    with http_server(lambda request: 404 if request.method == "HEAD" else error) as busy:
        report = operation(busy.port).attempt()
    assert (report.ending, report.failure.error_class, len(busy.requests)) == (ending, error_class, 2)


def test_a_step_can_put_and_replace(operation, stored):
    @step("test.upload")
    def upload(ctx):
        draft = s3.put(ctx, "draft", "a.txt", "draft")
        return {"size": s3.put(ctx, "final", "a.txt", b"\xff\0", if_match=draft.etag).size}

    assert outputs_of(operation(step=upload).attempt()) == {"size": 2}
    assert stored() == b"\xff\0"


def test_no_part_of_the_uri_is_dropped():
    write = Operation(s3.s3_step, "s3://reports/week#3", {"path": "a"}, {"content": TEXT})
    assert "must be s3://BUCKET/PREFIX" in refusal(write.attempt())
