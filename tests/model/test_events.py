import pytest
from msgspec import Raw

from chordal_shared.errors import Failure
from chordal_shared.model import events
from chordal_shared.model.events import MoveEvent, decode_entries, encode_entry

ERROR = Failure("CH-1", "no")
STORED = [
    (events.PauseEvent(), '"pause",1,{}'),
    (events.OfferedEvent("o", "q", batch=3), '"offered",1,{"offer":"o","queue":"q","slice":3}'),
    (
        events.UnknownEvent(why="w", error=ERROR),
        '"unknown",1,{"error":{"code":"CH-1","message":"no"},"why":"w"}',
    ),
    (
        events.SignalEvent("go", "me", {"n": Raw(b"1")}),
        '"signal",1,{"name":"go","by":"me","outputs":{"n":1}}',
    ),
    (events.AskedEvent(["ana"], 5.0), '"asked",1,{"approvers":["ana"],"deadline":5.0}'),
    (events.EscalatedEvent(["bo"]), '"escalated",1,{"approvers":["bo"]}'),
    (events.LateEvent("returned", outputs={}), '"late",1,{"ending":"returned","outputs":{}}'),
]


def read(detail, name="RUNNING>FAILED"):
    return decode_entries([(7, f'[5,1042,null,[["pay","{name}",1,{detail}]]]')])[0]


@pytest.mark.parametrize(("event", "text"), STORED)
def test_an_event_keeps_its_stored_form(event, text):
    entry = encode_entry("slot", None, [("pay", event.NAME, 1, event)])
    assert entry == f'"slot",null,[["pay",{text}]]]'
    assert decode_entries([(0, "[5," + entry)])[0].decode(type(event)) == event


def test_a_field_of_another_type_is_read_as_none():
    move = read('{"seconds":"long","delay":2,"new":1,"error":{"code":"CH-1","message":7}}').decode(MoveEvent)
    assert move == MoveEvent(delay=2, error=Failure("CH-1", None))
    assert read("[]", "ended").decode(events.EndedEvent).outcome is None


def test_an_unknown_event_is_read_as_it_is():
    event = read('{"a":1}', "novel")
    assert (event.write, event.worker, event.event, event.details) == (7, "1042", "novel", {"a": 1})
