"""The command that lists a loop's items."""

import io
import sys
from collections.abc import Iterator
from itertools import islice

import click

from chordal.cli.options import fleet_command, open_client, wants_json
from chordal.cli.output import echo, print_json_array, print_table, short_json
from chordal.cli.run_ids import RUN_ID
from chordal.history.items import ItemRecord, read_items

_ROWS_ALIGNED = 5000


@fleet_command
@click.argument("run_id", metavar="ID", type=RUN_ID)
@click.argument("node")
@click.option("--failed", is_flag=True, help="Only the items that failed, or that the loop ended without.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
def items(run_id: str, node: str, failed: bool, as_csv: bool) -> None:
    """List a loop's items, with the value or the error of each. The run may still be going.

    NODE is the id of the loop or of its body.
    """
    if as_csv and wants_json():
        raise click.UsageError("give --csv or --json, not both.")
    found = read_items(open_client().engine, run_id, node, only_failed=failed)
    records = (record.as_shown() for _, record in found)
    if wants_json():
        print_json_array(records)
    elif as_csv:
        _print_csv(records)
    elif not _print_rows(records):
        echo("No item has failed." if failed else f"{node!r} has no items.")


def _print_csv(records: Iterator[ItemRecord]) -> None:
    from chordal.history.spreadsheet import write_csv

    if sys.stdout.isatty():
        write_csv(records, text := io.StringIO())
        echo(text.getvalue().rstrip())
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    write_csv(records, sys.stdout)


def _print_rows(records: Iterator[ItemRecord]) -> bool:
    """False if there are none."""
    headings = ["key", "state", "item", "result"]
    while rows := [_row(record) for record in islice(records, _ROWS_ALIGNED)]:
        print_table(headings, rows)
        headings = []
    return not headings


def _row(record: ItemRecord) -> list[object]:
    result = None if record.value is None else short_json(record.value)
    if error := record.error:
        result = f"{error['code']} {error['class']}: {error['message']}"
    return [record.key, record.state, short_json(record.item, 100), result]
