"""Draws the manual's diagram of an effect's states from their table. Run this file to write it in."""

import re
from collections import defaultdict
from pathlib import Path

from chordal_shared.model.effect import TRANSITIONS, EffectState

PAGE = Path(__file__).parents[2] / "docs" / "explanation" / "effects.md"
MARKED = re.compile(r"(?<=<!-- effect lifecycle -->\n).*?(?=<!-- end -->)", re.DOTALL)


def diagram_and_table():
    events = defaultdict(list)
    for old, row in TRANSITIONS.items():
        for event, new in row.items():
            if new is not old:
                events[old.name, new.name].append(event.value)
    lines = ["```mermaid", "stateDiagram-v2", "    [*] --> INTENDED"]
    lines += [f"    {old} --> {new}" for old, new in events]
    lines += ["```", "", "| State | Meaning |", "|---|---|"]
    lines += [f"| {state.name} | {state.value.capitalize()}. |" for state in EffectState]
    lines += ["", "| From | To | When |", "|---|---|---|"]
    lines += [f"| {old} | {new} | {'; or '.join(texts)} |" for (old, new), texts in events.items()]
    return "\n".join(lines) + "\n"


def test_the_manual_shows_the_table_that_the_rules_follow():
    assert MARKED.search(PAGE.read_text())[0] == diagram_and_table()


if __name__ == "__main__":
    PAGE.write_text(MARKED.sub(lambda _: diagram_and_table(), PAGE.read_text()))
