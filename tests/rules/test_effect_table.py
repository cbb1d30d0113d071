"""What the table of an effect's transitions promises."""

import pytest

from chordal_shared.model.attempt import Contract
from chordal_shared.model.effect import TRANSITIONS, Effect, EffectEvent, EffectState

ROWS = [(old, event, new) for old, row in TRANSITIONS.items() for event, new in row.items()]
CONTRACT = Contract(idempotent=False)
EXAMPLES = {
    EffectState.INTENDED: Effect(CONTRACT),
    EffectState.UNKNOWN: Effect(CONTRACT, "unknown", since=1.0),
    EffectState.HELD: Effect(CONTRACT, "unknown", since=1.0, held="no probe"),
    EffectState.UNUSABLE: Effect(CONTRACT, "committed", since=1.0, held="no result"),
}


def test_only_the_word_of_somebody_who_can_know_makes_an_effect_absent():
    events = {event.name for _, event, new in ROWS if new is EffectState.ABSENT}
    assert events == {"DECLINED", "PROVEN_ABSENT", "HARMLESS", "RESOLVED_ABSENT"}


def test_silence_settles_nothing():
    states = {new for _, event, new in ROWS if event is EffectEvent.NO_ANSWER}
    assert states == {EffectState.UNKNOWN, EffectState.HELD}


def test_an_effect_that_is_known_to_exist_is_never_doubted_again():
    assert set(TRANSITIONS[EffectState.UNUSABLE].values()) == {EffectState.UNUSABLE, EffectState.COMMITTED}


@pytest.mark.parametrize(("old", "event", "new"), ROWS)
def test_each_row_leaves_a_record_that_reads_as_its_state(old, event, new):
    changes = {"since": 1.0} if TRANSITIONS[new] else {}
    changes |= {"held": "why"} if event is EffectEvent.CANNOT_TELL else {}
    assert EXAMPLES[old].after(event, **changes).state is new


def test_an_event_that_the_table_lacks_is_refused():
    with pytest.raises(ValueError, match="INTENDED cannot take the event PROVEN_ABSENT"):
        Effect(CONTRACT).after(EffectEvent.PROVEN_ABSENT)
