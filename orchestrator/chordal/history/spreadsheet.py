"""Writes a loop's items as CSV that a spreadsheet opens rightly, and in which no text becomes a formula."""

import csv
import re
import tempfile
from collections.abc import Iterable
from typing import Any, TextIO

import msgspec

from chordal.history.items import ItemRecord

BYTE_ORDER_MARK = "\ufeff"
"""Without it, Excel takes UTF-8 for the local code page."""
_MOST_FIELDS = 200
_STARTS_FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode


def cell(value: Any) -> str:
    """A value's text, after an apostrophe if a spreadsheet would work it out. `-12.50` stays a number."""
    text = value if type(value) is str else "" if value is None else _encode(value).decode()
    return "'" + text if _STARTS_FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


class _Columns:
    """The columns of the items or of the values: one for each field of a map, and one for anything else."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._positions: dict[str, int] = {}

    @property
    def headings(self) -> list[str]:
        return list(self._positions) or [self._name]

    def cells(self, value: Any) -> list[str]:
        """As many as there are columns so far."""
        positions = self._positions
        fields = {} if value is None else {self._name: value}
        if isinstance(value, dict):
            spread = {f"{self._name}.{name}": part for name, part in value.items()}
            if len(positions.keys() | spread.keys()) <= _MOST_FIELDS:
                fields = spread
        cells = {positions.setdefault(name, len(positions)): cell(part) for name, part in fields.items()}
        return [cells.get(position, "") for position in range(len(positions))]


def write_csv(records: Iterable[ItemRecord], out: TextIO) -> None:
    """Any item may add a column, so the rows wait in a temporary file until the headings are known."""
    items, values = _Columns("item"), _Columns("value")
    with tempfile.TemporaryFile() as rows:
        for record in records:
            error = [cell((record.error or {}).get(part)) for part in ("message", "class", "code")]
            start = [record.index, cell(record.key), record.state]
            rows.write(_encode((start, items.cells(record.item), values.cells(record.value), error)) + b"\n")
        rows.seek(0)
        out.write(BYTE_ORDER_MARK)
        writer = csv.writer(out)
        item_headings, value_headings = items.headings, values.headings
        writer.writerow(
            ["index", "key", "state", *item_headings, *value_headings, "error", "error_class", "error_code"]
        )
        for start, item, value, error in map(_decode, rows):
            item += [""] * (len(item_headings) - len(item))
            value += [""] * (len(value_headings) - len(value))
            writer.writerow([*start, *item, *value, *error])
