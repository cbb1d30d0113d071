from ipaddress import IPv4Address
from pathlib import Path

import pytest

from chordal_shared.steps.interface import Codec
from chordal_shared.values import BadValue, parse_text


@pytest.mark.parametrize(
    ("text", "port_type", "words"),
    [
        ('[{"a": {"b": 1, "b": 2}}]', "array<json>", "'b' appears twice"),
        ('{"a": 1, "\\u0061": 2}', "order", "'a' appears twice"),
        ("[NaN]", "json", "not a finite number"),
        ("12345678901234567.89", "number", "more digits than a number can hold"),
        ('{"amount": 12345678901234567.89}', "json", "more digits than a number can hold"),
    ],
)
def test_text_that_would_lose_something_is_refused(text, port_type, words):
    with pytest.raises(BadValue, match=words):
        parse_text(text, port_type)


@pytest.mark.parametrize("text", ["3.14159265358979323846", "6.02214076e23", "1000000000000000000000.0"])
def test_a_long_number_that_keeps_its_meaning_is_read(text):
    assert parse_text(text, "number") == parse_text(text, "json") == float(text)


@pytest.mark.parametrize("value", [Path("my rows.csv"), IPv4Address("192.0.2.1")])
def test_a_class_that_is_written_as_text_can_be_typed_without_quotes(value):
    codec = Codec(type(value) if isinstance(value, IPv4Address) else Path)
    assert codec.load(parse_text(str(value), codec.port_type), "it") == value
