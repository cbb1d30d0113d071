"""Commands that export, verify, compare, explain and remove the evidence of runs, and promote outputs."""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from chordal.cli.options import PATH, fleet_command, key_id_option, open_client, wants_json
from chordal.cli.output import (
    echo,
    local_time,
    one_line,
    plural,
    print_details,
    print_notes,
    print_section,
    short_json,
    show,
)
from chordal.cli.run_ids import RUN_ID, RUN_ID_OR_FOLDER
from chordal.client import evidence
from chordal.evidence.diff import ChangedOperation, Difference
from chordal.evidence.explain import Explanation
from chordal.evidence.file_lineage import TracedFile
from chordal.evidence.retention import Collected
from chordal.evidence.verify import Verification
from chordal.history.files import FileChange, shown_name, summary_of
from chordal_shared.errors import NotFound
from chordal_shared.files.reference import replace_refs

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


@fleet_command
@click.argument("run_id", metavar="ID", type=RUN_ID)
@click.argument("folder", metavar="DIR", type=PATH)
@click.option(
    "--sign", "--key", "key", metavar="FILE", help="Sign it with this private key, from `chordal keygen`."
)
@key_id_option
def export(run_id: str, folder: str, key: str | None, key_id: str | None) -> None:
    """Write a finished run's bundle, with its large values and stored files, to a new or empty folder."""
    if key_id and not key:
        raise click.UsageError("--key-id names the key given with --sign")
    manifest = open_client().run(run_id).export(folder, sign=key, key_id=key_id)
    size = sum(file.bytes for file in manifest.files.values())
    signed = f", signed with the key {manifest.signer.key_id}" if manifest.signer else ""
    show(manifest, f"Wrote run {run_id} to {folder}: {size:,} bytes{signed}.")
    if (conflicts := sum(not found.acknowledged for found in manifest.conflicts)) and not wants_json():
        echo(f"It records {plural(conflicts, 'open conflict')}, so it will not verify.", state="conflict")


@fleet_command
@click.argument("source", metavar="ID|DIR", type=RUN_ID_OR_FOLDER)
@click.option(
    "--key", "--trusted-key", "keys", metavar="FILE", multiple=True,
    help="Require a signature by this public key. May be repeated.  [default for DIR: CHORDAL_TRUSTED_KEYS]",
)  # fmt: skip
def verify(source: str, keys: Sequence[str]) -> int:
    """Check a bundle's digests, its signature, and that its records agree.

    A folder needs no Redis. Exits 0 if it is intact, 1 if it is not, and 2 if the tool failed.
    """
    client = open_client()
    try:
        found = client.verify(source, keys)
    except NotFound:
        if not os.path.isdir(source):
            raise
        found = client.verify(Path(source), keys)
    show(found, partial(_print_verification, source))
    return int(not found.intact)


def _print_verification(source: str, found: Verification) -> None:
    subject = f"run {found.run}: {found.outcome}" if found.outcome else source
    if found.intact:
        signed = f", signed with the key {found.signed_by}" if found.signed_by else ""
        content = f", with {plural(found.files, 'stored file')}" if found.files else ""
        echo(f"{subject}, verified{content}{signed}", state="ok")
    else:
        echo(f"{subject}, NOT verified", state="problem")
    for problem in found.problems:
        echo(f"  {one_line(problem.file)}: {one_line(problem.message)}")
    if found.more_problems:
        echo(f"  and {plural(found.more_problems, 'more problem')}")
    if erased := found.erased:
        what = f"{plural(erased.values, 'value')} and {plural(erased.texts, 'text')}"
        why = f": {erased.reason}" if erased.reason else ""
        print_notes([f"{erased.by} erased {what} at {local_time(erased.time)}{why}"])
    print_notes(found.notes)


@fleet_command
@click.argument("a", type=RUN_ID_OR_FOLDER)
@click.argument("b", type=RUN_ID_OR_FOLDER)
@click.option("--exit-code", is_flag=True, help="Exit 1 if they differ.")
def diff(a: str, b: str, exit_code: bool) -> int:
    """Say which identity of two finished runs differs first, then which nodes and loop items.

    A and B are run ids, or folders that `export` wrote.
    """
    found = open_client().diff(a, b)
    show(found, _print_difference)
    return int(exit_code and not found.same)


def _print_difference(found: Difference) -> None:
    if found.same:
        echo(f"Runs {found.runs[0]} and {found.runs[1]} are the same in all six identities.")
        return
    first = found.first
    echo(f"The first to differ is the {first} fingerprint." if first else "Only the outcomes differ.")
    lists = {"outcomes": found.outcomes, "inputs": found.inputs, "outputs": found.outputs}
    print_details([*found.identities.items(), *((name, ", ".join(of)) for name, of in lists.items() if of)])
    print_section("Definitions", [(name, ", ".join(fields)) for name, fields in found.nodes.items()])
    print_section("Source files", [_change_row(change) for change in found.source_files])
    print_section("Output files", [_change_row(change) for change in found.output_files])
    operations = [(op.operation, _aspects(op.differs, op.states), _detail(op)) for op in found.operations]
    print_section("Operations", operations)


def _change_row(change: FileChange) -> tuple[str, str]:
    return change.change, f"{change.was} to {change.name}" if change.was else change.name


def _detail(op: ChangedOperation) -> str:
    """What became of its files, or else its item."""
    sides = (("input", op.input_files), ("output", op.output_files))
    if files := "; ".join(f"{side} {summary_of(changes)}" for side, changes in sides if changes):
        return files
    return "" if op.item is None else short_json(replace_refs(op.item, shown_name), 100)


def _aspects(differs: list[str], states: tuple[str | None, str | None]) -> str:
    if None in states:
        return f"only in {'A' if states[0] else 'B'}"
    return ", ".join(f"{states[0]} to {states[1]}" if aspect == "state" else aspect for aspect in differs)


@fleet_command
@click.argument("source", metavar="ID|DIR", type=RUN_ID_OR_FOLDER)
@click.argument("subject", metavar="[NODE|OUTPUT|FILE]", required=False)
@click.option("--output", metavar="NAME", help="One of the run's outputs, even if a node has the same name.")
def explain(source: str, subject: str | None, output: str | None) -> None:
    """Say where an output came from, or why a node ran, was skipped, was never reached or used the cache.

    NODE may name a loop's item, as in 'each[3]/pay'. FILE is the name, path or digest of one of the run's
    files, which is traced to those that it was made from.
    """
    name = output if subject is None else subject
    if name is None or (subject is not None and output is not None):
        raise click.UsageError("name one node or one output")
    if evidence.is_folder(source):
        found = evidence.explain_folder(source, name, is_output=output is not None)
    else:
        found = open_client().run(source).explain(name, is_output=output is not None)
    show(found, _print_explanation)


def _print_explanation(found: Explanation) -> None:
    if found.output is not None:
        made = f"{found.digest}, from {found.operation}" if found.digest else "not produced"
        echo(f"output {found.output}: {made}")
    echo(f"{found.operation}: {found.state}", state=found.state)
    for sentence in found.why:
        echo(f"  {one_line(sentence)}")
    attempts = [
        (a.attempt, a.ending or "RUNNING", a.worker, local_time(a.started), a.error or "")
        for a in found.attempts
    ]
    print_section("Attempts", attempts)
    if found.items:
        print_section("Iterations", [(f"{count:,}", fate) for fate, count in found.items.counts.items()])
        print_section("Among them", list(found.items.notable.items()))
    identities = [
        *((f"output {port}", digest) for port, digest in found.outputs.items()),
        *((f"artifact {one['id']} ({one['access']})", one["digest"]) for one in found.artifacts),
        ("effect", found.effect and "{status}, {guarantee}, key {key}".format_map(found.effect)),
        *((name, getattr(found, name)) for name in ("step", "execution", "code", "inputs", "environment")),
        ("cache key", found.cache and found.cache.get("key")),
        ("plan", found.plan),
        ("graph", found.graph),
    ]
    print_section("Identities", [row for row in identities if row[1]])
    upstream = [
        (u.operation, u.state, f"from {u.reused}" if u.reused else f"attempt {u.attempt}", f"feeds {u.feeds}")
        for u in found.upstream
    ]
    print_section("Upstream", upstream)
    for title, files in (
        ("Files", found.files),
        ("Made from", found.made_from),
        ("Sources", found.source_files),
    ):
        print_section(title, [_file_row(file) for file in files])


def _file_row(file: TracedFile) -> tuple[str, ...]:
    origin = f"from {file.operation}" if file.operation else "given to the run"
    return file.place or file.name, f"{file.digest:.19}", origin, f"feeds {file.feeds}" if file.feeds else ""


@fleet_command
@click.argument("run_id", metavar="ID", type=RUN_ID)
@click.argument("output")
@click.argument("destination", metavar="DEST")
@click.option("--overwrite", is_flag=True, help="Replace a destination that holds something else.")
@click.option("--raw", is_flag=True, help="Write a text or binary output's own bytes, and not JSON.")
def promote(run_id: str, output: str, destination: str, overwrite: bool, raw: bool) -> None:
    """Verify a run, then copy one output or artifact to a path or URL, atomically and on record.

    If OUTPUT holds several files, DEST is a folder, in which they get their own names. OUTPUT may also name a
    step or a loop that made files.
    """
    done = open_client().run(run_id).promote(output, destination, overwrite=overwrite, raw=raw)
    count = "" if done.files is None else f" ({plural(done.files, 'file')})"
    show(done, f"Promoted {output} of run {run_id} to {done.destination}{count}.")
    if not wants_json():
        digests = {"source": done.source_digest, "destination": done.destination_digest}
        print_details([*digests.items(), (done.decision, done.reason)])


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
@click.option(
    "--erase", metavar="ID", type=RUN_ID, help="Instead, erase this run's values. Its bundle still verifies."
)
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
    """Remove old bundles, and the large values and stored files that nothing refers to.

    It is safe beside live runs, and deletes nothing outside the store.
    """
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
    runs = [plural(len(done.removed), "run"), plural(done.leftovers, "unfinished file")]
    counts = [] if done.erased else runs
    counts += [plural(done.values, "large value"), plural(done.cache_entries, "cached result")]
    counts += [plural(done.files, "stored file")] if done.files else []
    echo(f"{'Would remove' if done.dry_run else 'Removed'} {', '.join(counts)}.")
    print_section("Runs", [[run] for run in done.removed])
    print_section("Kept past retention", list(done.kept.items()))
    print_notes(done.notes)
