import hashlib

import fsspec
import pytest

from chordal_shared.identities import digest
from chordal_shared.model.plan import Artifact
from chordal_shared.steps.definition import step
from support.performing import outputs_of, perform


def using(function, uri, direction, declared=None):
    work = step("work")(lambda ctx: function(ctx.artifact("data")))
    return perform(work, artifacts=[(Artifact("data", "dataset", uri=str(uri), digest=declared), direction)])


def records(report):
    return [(each["access"], each["digest"]) for each in report.facts["artifacts"]]


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "my données [1].txt"
    path.write_bytes(b"old")
    return path


def test_the_step_reads_what_was_checked_even_if_the_source_changes(file):
    copies = []

    def read(artifact):
        file.write_bytes(b"swapped")
        copies.append(artifact.path)
        return {"text": artifact.read_text()}

    report = using(read, file.as_uri(), "in", digest(b"old"))
    assert (outputs_of(report), records(report)) == ({"text": "old"}, [("read", digest(b"old"))])
    assert not copies[0].exists()


@pytest.mark.parametrize("declared", [digest(b"other"), "crc32:1", "nonsense"])
def test_an_input_that_cannot_be_shown_to_match_stops_the_step(file, declared):
    report = using(lambda _: pytest.fail("it ran"), file, "in", declared)
    assert (report.ending, report.failure.code, report.failure.structural) == ("declined", "HX-4105", True)


def test_other_algorithms_and_upper_case_digests_are_checked(file):
    declared = "sha512:" + hashlib.sha512(b"old").hexdigest().upper()
    assert records(using(lambda _: None, file, "in", declared)) == [("read", declared.lower())]


def test_a_missing_input_is_declined(tmp_path):
    report = using(lambda _: pytest.fail("it ran"), tmp_path / "gone", "in", digest(b""))
    assert (report.ending, report.failure.error_class) == ("declined", "not_found")


def test_both_digests_of_a_changed_artifact_are_recorded(tmp_path):
    uri = f"memory://{tmp_path.name}/data"
    fsspec.filesystem("memory").pipe(uri, b"old")
    report = using(lambda data: data.write_bytes(data.read_bytes() + b"er"), uri, "inout", digest(b"old"))
    assert records(report) == [("read", digest(b"old")), ("written", digest(b"older"))]
    assert fsspec.filesystem("memory").cat(uri) == b"older"


def test_a_write_that_fails_or_is_not_allowed_changes_nothing(file):
    def half(artifact):
        with artifact.open("wb") as stream:
            stream.write(b"half")
            raise RuntimeError

    assert using(half, file, "out").ending == "raised"
    assert using(lambda data: data.write_text("new"), file, "in").failure.error_class == "unauthorized"
    assert using(lambda data: data.write_text("new"), file, "out", digest(b"x")).failure.code == "HX-4105"
    assert (file.read_bytes(), list(file.parent.iterdir())) == (b"old", [file])


def test_an_output_written_by_other_means_is_measured_and_checked(file):
    def write(_):
        file.write_bytes(b"new")

    assert records(using(write, file, "out")) == [("found", digest(b"new"))]
    report = using(write, file, "out", digest(b"other"))
    assert (report.ending, report.failure.code) == ("unusable", "HX-4105")


@pytest.mark.parametrize("direction", ["out", "inout"])
def test_a_change_to_the_private_copy_is_published_or_refused_and_never_lost(file, direction):
    def change(artifact):
        artifact.path.write_bytes(b"new")

    def publish(artifact):
        change(artifact)
        artifact.publish(artifact.path)

    assert outputs_of(using(lambda artifact: {"text": artifact.read_text()}, file, direction)) == {
        "text": "old"
    }
    assert (using(change, file, direction).failure.code, file.read_bytes()) == ("CH-4133", b"old")
    assert (using(publish, file, direction).failure, file.read_bytes()) == (None, b"new")
