"""Mistakes in a typed workflow are refused at their line, by Chordal and by mypy."""

import re
import runpy
import textwrap

import pytest

from chordal import Refused
from support.cli import chordal

PRELUDE = """\
import json, time, uuid
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from chordal import Context, Item, either, otherwise, step, when, workflow

@dataclass
class Row:
    seller: str
    amount: Decimal
    note: str | None

@step
def load(day: date) -> list[Row]: return []
@step(idempotent=False, retry=3)
def pay(ctx: Context, row: Row) -> str: return ""
@step
def say(text: str) -> str: return text
@step
async def total(results: list[Item[Row, str]]) -> Decimal: return Decimal(0)
@step
def untyped(value): return value  # type: ignore[no-untyped-def]

@workflow
def flow(day: date, n: int) -> str:
    rows = load(day)
"""
WIRING = {
    "load(n)  # here": "'day' takes date, and is given int",
    "load(dya=day)  # here": "did you mean 'day'",
    "pay()  # here": "missing a required argument",
    "pay(rows)  # here": r"takes Row, and is given list\[Row\]",
    "say(rows[0].selller)  # here": "did you mean 'seller'",
    "say(rows[0].note)  # here": "either",
    "say(5)  # here": "5 is not a string",
    "say.map(rows)  # here": "takes str, and is given Row",
    "total(pay.map(rows))  # here": r"given list\[str\]",
    "say(total(pay.try_map(rows)))  # here": "given Decimal",
    "rows[0].amount * 1.5  # here": "Python has no",
    "pay.options(retyr=1)  # here": "did you mean 'retry'",
    "return n  # here": "takes str, and is given int",
}
OTHERS = {
    "if n > 1:  # here\n    pass": "with when",
    "for row in rows:  # here\n    pass": r"step\.map",
    "n > 1 and n < 5  # here": "& |",
    "len(rows)  # here": r"length\(x\)",
    "say(f'on {day}')  # here": "f-string",
    "say(f'on {day!r}')  # here": "text made from a stand-in",
    "n in {1, 2}  # here": "contains",
    "range(n)  # here": "cannot count",
    "json.dumps(n)  # here": "needs a value",
    "rows[0].seller = 'x'  # here": "cannot be changed",
    "rows[0].seller.upper()  # here": "in a step",
    "say('a' if rows[0].note is None else 'b')  # here": "== or !=",
    "isinstance(n, int)  # here": "looks at the stand-in",
    "day == '2027-01-02'  # here": "never equal",
    "untyped(rows)  # here": "annotate it in full",
    "pay.map(rows, key='selller')  # here": "did you mean 'seller'",
    "load(date.today())  # here": "same today",
    "when(n > 1)  # here": "with when",
    "with when(n):  # here\n    pass": "compare it",
    "with otherwise():  # here\n    pass": "straight after",
    "with when(n > 1):\n    return 'early'  # here": "would always happen",
    "fee = 'a'\nwith when(n > 1):\n    fee = 'b'\nsay(fee)  # here": "choose",
    "with when(n > 1):\n    said = say('a')\nsay(said)  # here": r"either\(a, b\)",
    "with when(n > 1):\n    more = n + 1\neither(more, n)  # here": "choose",
    "try:  # here\n    say('a')\nexcept Exception:\n    pass": "on_error",
    "say('a' if load(day)[0].note is None else 'b')  # here": "== or !=",
    "notes = [rows[0].note]\n[say(each) for each in notes if each is None]  # here": "== or !=",
    "say.repeat('a', times=3, until=lambda text: text is not None)  # here": "== or !=",
    "def has_note(row):\n    return row.note is not None  # here\nhas_note(rows[0])": "== or !=",
    "time.sleep(0)  # here": "no run would wait",
    "say(str(time.time()))  # here": "same time",
    "@dataclass\nclass Order:\n    n: int\n    id: uuid.UUID = field(default_factory=uuid.uuid4)\n"
    "Order(n)  # here": "same default for Order.id",
    "tags = []\nwith when(n > 1):\n    tags.append('big')\nsay.map(tags)  # here": "choose",
    "fees = {}\nwith when(n > 1):\n    fees['a'] = n\nuntyped(fees)  # here": "choose",
    "with when(n > 1):\n    raise ValueError('too many')  # here": "call a step that raises",
    "flow(day, n)  # here": "cannot call itself",
}


def source_with(body):
    return PRELUDE + textwrap.indent(f"{body}\nreturn ''\n", "    ")


@pytest.mark.parametrize(("body", "advice"), {**WIRING, **OTHERS}.items())
def test_a_mistake_is_refused_at_its_line(tmp_path, body, advice):
    (file := tmp_path / "flows.py").write_text(source := source_with(body))
    line = source[: source.index("# here")].count("\n") + 1
    with pytest.raises(Refused, match=rf"flows\.py:{line}: .*{advice}"):
        runpy.run_path(str(file), run_name=__name__ + "_flows")["flow"].to_bytes()


def test_validate_reports_the_line_with_no_traceback(tmp_path):
    (tmp_path / "my flows.py").write_text(source_with("len(rows)"))
    assert "CH-1150  my flows.py:27:1" in chordal("validate", "my flows.py:flow", cwd=tmp_path, expect=1).out
    assert "did you mean 'flow'" in chordal("plan", "my flows.py:flwo", cwd=tmp_path, expect=1).err


@pytest.mark.long
def test_mypy_sees_the_wiring_too(tmp_path):
    mypy = pytest.importorskip("mypy.api")
    right = "total(pay.options(retry=2).try_map(rows, key='seller')) + 1\n"
    right += "say(pay(rows[0]) + pay(Context(), rows[0]))"
    (file := tmp_path / "flows.py").write_text(source := source_with("\n".join([right, *WIRING])))
    report = mypy.run(["--strict", "--follow-imports=silent", str(file)])[0]
    wrong = {number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# here")}
    assert set(map(int, re.findall(r"flows\.py:(\d+): error", report))) == wrong, report
