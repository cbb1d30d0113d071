"""Commands that back a fleet up, and restore it."""

import click

from chordal.cli.options import current_settings, fleet_command, open_client, required_reason_option
from chordal.cli.output import plural, show
from chordal.engine.arguments import require_reason


@fleet_command
@click.argument("destination")
@click.option("--keep", type=click.IntRange(1), metavar="N", help="Then remove all but the latest N backups.")
def backup(destination: str, keep: int | None) -> None:
    """Save the ledger and the store to DESTINATION, a folder or a URL. The fleet carries on meanwhile.

    Use the same destination each time: only the store's new files are copied.
    """
    from chordal.client.backup import back_up

    done = back_up(open_client().engine, destination, keep)
    text = (
        f"Backup {done.name} has the ledger and {plural(done.files, 'file')}, of which {done.copied:,} new."
    )
    show(
        done._asdict(), text + (f" Removed {plural(len(done.removed), 'older backup')}." * bool(done.removed))
    )


@fleet_command
@click.argument("source")
@click.option("--name", metavar="NAME", help="Which backup.  [default: the latest]")
@click.option("--replace", is_flag=True, help="Discard the runs and schedules that the namespace has now.")
@required_reason_option
def restore(source: str, name: str | None, replace: bool, reason: str) -> None:
    """Restore the ledger from SOURCE, and the store too if CHORDAL_STORE is empty. Stop the workers first.

    SOURCE is a destination of `chordal backup`, or an RDB file. Other namespaces are left as they are.
    """
    from chordal.client import backup as backups
    from chordal.evidence.reinstate import reinstate_runs
    from chordal.history import audit
    from chordal.local.stack import LocalStack

    require_reason(reason)
    settings = current_settings()
    if settings.url is None:
        settings = click.get_current_context().with_resource(LocalStack(settings)).settings
    name, files = backups.restore(settings, source, name, replace=replace)
    client = open_client(settings)
    engine, ledger = client.engine, client.engine.ledger
    engine.store.check_mark()
    audit.record(write := ledger.write(), "restore", client.by, subject=name, reason=reason)
    ledger.apply_anyway(write)
    later = reinstate_runs(engine) if engine.store.open() else 0
    text = (
        f"Restored {name}, with {plural(files, 'file')} of the store and {plural(later, 'later run')} from "
        "its bundles.\nThe ledger does not know which effects were made since, so it probes or holds each. "
        "Start the workers, submit the missing runs again with their old ids, and then run "
        "`chordal attest --restore --reason TEXT`."
    )
    show({"backup": name, "files": files, "later_runs": later}, text)
