import json

import pytest
from msgspec import Raw

from chordal.history.user_data import blobs_in, layout_of_event, layout_of_field, rewrite
from chordal_shared.model.events import EventLine

FAILURE = {"code": "CH-4001", "message": "SECRET", "traceback": "SECRET"}
PORTS = {"message": "SECRET", "n": ["SECRET"]}
RECORDS = {
    "each[0]/pay": {
        "item": "SECRET",
        "received": PORTS,
        "outputs": PORTS,
        "failure": FAILURE,
        "effect": {"target": "SECRET", "held": "SECRET", "cause": FAILURE},
        "sub_call": {"config": {"url": "SECRET"}, "inputs": PORTS},
        "ending": {"outputs": PORTS, "failure": FAILURE},
    },
    "@head": {"inputs": PORTS},
    "@result": {"outputs": PORTS},
    "@errors:1": {"failure": FAILURE},
    "@halt:each": {"failure": FAILURE},
    "@source-halt": {"failure": FAILURE},
    "@signal:go": {"outputs": PORTS},
    "@recorded:pay": {"outputs": PORTS, "failure": FAILURE},
    "@past:pay": {
        "effect": {"outputs": PORTS, "target": "SECRET"},
        "applied": {"target": "SECRET"},
        "successes": [{"outputs": PORTS}],
        "files": [{"target": "SECRET"}],
        "changed": {"target": "SECRET"},
        "failure": ["run", FAILURE],
    },
    "@from-a-later-version": {"outputs": PORTS, "why": "SECRET"},
}
EVENTS = {
    "RUNNING>FAILED": {"error": FAILURE},
    "call-failed": {"error": FAILURE},
    "abandoned": {"error": FAILURE},
    "log": {"text": "SECRET"},
    "late": {"error": FAILURE, "outputs": PORTS},
    "warning": {"message": "SECRET"},
    "unknown": {"error": FAILURE, "why": "SECRET"},
    "verdict": {"detail": ["SECRET"]},
    "held": {"why": "SECRET"},
    "signal": {"outputs": PORTS},
    "decision": {"outputs": PORTS},
    "from-a-later-version": {"outputs": PORTS, "error": FAILURE},
}


def raw(value):
    return Raw(json.dumps(value, separators=(",", ":")).encode())


def assert_all_found(data, layout):
    rewritten = json.loads(bytes(rewrite(raw({**data, "other": 1}), layout, lambda role, part: Raw(b"0"))))
    assert "SECRET" not in str(rewritten)
    assert list(rewritten) == [*data, "other"] and rewritten["other"] == 1


@pytest.mark.parametrize("field", RECORDS)
def test_all_of_the_users_data_in_a_record_is_found(field):
    assert_all_found(RECORDS[field], layout_of_field(field))


@pytest.mark.parametrize("name", EVENTS)
def test_all_of_the_users_data_in_an_event_is_found(name):
    assert_all_found(EVENTS[name], layout_of_event(EventLine(0, 0, "", None, "pay", name, 1)))


def test_only_a_value_can_refer_to_a_blob():
    head = {"inputs": {"large": {"$blob": "one"}}, "by": {"item": {"$blob": "two"}}}
    assert blobs_in(raw(head), layout_of_field("@head")) == {"one"}
