import re
from pathlib import Path

from chordal_shared.model.events import Event, FactsEvent

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "bundle-format.md"
KINDS = [kind for kind in Event.__subclasses__() if hasattr(kind, "NAME")]


def test_the_bundle_format_lists_every_event():
    table = PAGE.read_text().partition("| `event` | What it records |")[2].partition("\n\n")[0]
    listed = {name for row in table.splitlines()[2:] for name in re.findall(r"`([a-z]+)`", row.split("|")[1])}
    assert listed == {kind.NAME for kind in (*KINDS, FactsEvent)}


def test_no_event_has_a_field_that_a_trace_would_overwrite():
    taken = {"node", "operation", "event", "from", "to", "attempt", "time", "worker", "task"}
    assert [kind for kind in KINDS if taken & set(kind.__struct_encode_fields__)] == []
