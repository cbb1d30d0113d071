"""The command that removes old evidence, or erases one run's values."""

import re

import click

from chordal.cli.options import fleet_command, open_client
from chordal.cli.output import echo, plural, print_notes, print_section, show
from chordal.evidence.retention import Collected

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def _age(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if match := re.fullmatch(r"0|(\d{1,12}(?:\.\d+)?) ?([smhdw])", text.strip()):
        return float(match[1]) * _UNITS[match[2]] if match[1] else 0.0
    raise click.BadParameter(f"{text!r} is not an age such as 90s, 45m, 12h, 30d or 2w")


@fleet_command
@click.option(
    "--older-than", metavar="AGE", callback=_age, help="Remove runs that ended this long ago.  [default: 30d]"
)
@click.option(
    "--keep-last", metavar="N", type=click.IntRange(0), default=0, help="But keep each workflow's last N."
)
@click.option("--cache-older-than", metavar="AGE", callback=_age, help="Also remove cache entries this old.")
@click.option("--erase", metavar="ID", help="Instead, erase this run's values. Its bundle still verifies.")
@click.option("--reason", metavar="TEXT", help="Why it is erased, for the record.")
@click.option("--dry-run", is_flag=True, help="Say what would go, and remove nothing.")
def gc(
    older_than: float | None,
    keep_last: int,
    cache_older_than: float | None,
    erase: str | None,
    reason: str | None,
    dry_run: bool,
) -> None:
    """Remove old bundles, and large values that nothing refers to. It is safe beside live runs."""
    if erase is None and reason is not None:
        raise click.UsageError("--reason goes with --erase")
    if erase is None:
        done = open_client().gc(
            older_than, keep_last=keep_last, cache_older_than=cache_older_than, dry_run=dry_run
        )
    elif (older_than, keep_last, cache_older_than) == (None, 0, None):
        done = open_client().run(erase).erase(reason, dry_run=dry_run)
    else:
        raise click.UsageError("--erase acts on one run, and takes no retention")
    show(done, _print_collection)


def _print_collection(done: Collected) -> None:
    if done.erased:
        erased = f"{plural(done.erased.values, 'value')} and {plural(done.erased.texts, 'text')}"
        echo(f"{'Would erase' if done.dry_run else 'Erased'} {erased} from the bundle.")
    counts = (
        [] if done.erased else [plural(len(done.removed), "run"), plural(done.leftovers, "unfinished file")]
    )
    counts += [plural(done.values, "large value"), plural(done.cache_entries, "cached result")]
    echo(f"{'Would remove' if done.dry_run else 'Removed'} {', '.join(counts)}.")
    print_section("Runs", [[run] for run in done.removed])
    print_section("Kept past retention", list(done.kept.items()))
    print_notes(done.notes)
