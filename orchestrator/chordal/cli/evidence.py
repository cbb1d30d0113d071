"""Bundles: exporting, verifying, comparing and explaining runs, and promoting outputs."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from chordal.cli.options import current_settings, fleet_options, json_option, open_client
from chordal.cli.output import (
    brief,
    counted,
    moment,
    one_line,
    print_json,
    print_notes,
    print_rows,
    print_table,
    say,
)
from chordal.client import evidence
from chordal_shared.errors import NotFound

if TYPE_CHECKING:
    from chordal.evidence.explain import Explanation
    from chordal.evidence.verify import Verification
    from chordal.history.sealed.format import Erasure


@click.command()
@click.argument("run_id", metavar="ID")
@click.argument("folder", metavar="DIR", type=click.Path(readable=False))
@click.option(
    "--sign", "--key", "key", metavar="FILE", help="Sign it with this private key, from `chordal keygen`."
)
@click.option("--key-id", metavar="ID", help="[default: the key file's name, without its suffix]")
@json_option
@fleet_options
def export(run_id: str, folder: str, key: str | None, key_id: str | None, as_json: bool) -> None:
    """Write a finished run's bundle, large values included, to a new or empty folder."""
    if key_id and not key:
        raise click.UsageError("--key-id names the key given with --sign")
    manifest = open_client().run(run_id).export(folder, sign=key, key_id=key_id)
    if as_json:
        print_json(manifest)
        return
    size = sum(file.bytes for file in manifest.files.values())
    signed = f", signed with the key {manifest.signer.key_id}" if manifest.signer else ""
    say(f"Wrote run {run_id} to {folder}: {size:,} bytes{signed}.")
    if unanswered := [conflict for conflict in manifest.conflicts if not conflict.acknowledged]:
        say(
            f"It records {counted(len(unanswered), 'open conflict')}, so it will not verify.",
            state="conflict",
        )


@click.command()
@click.argument("source", metavar="ID|DIR")
@click.option(
    "--key", "--trusted-key", "keys", metavar="FILE", multiple=True,
    help="Require a signature by this public key. May be repeated.  [default for DIR: CHORDAL_TRUSTED_KEYS]",
)  # fmt: skip
@json_option
@fleet_options
def verify(source: str, keys: Sequence[str], as_json: bool) -> int:
    """Check a bundle's digests, its signature and its story. A folder needs no Redis.

    Exits 0 if it is intact, 1 if it is not, and 2 if the tool failed.
    """
    found = _verify(source, keys)
    if as_json:
        print_json(found)
        return int(not found.intact)
    subject = f"run {found.run}: {found.outcome}" if found.outcome else source
    if found.intact:
        say(
            f"{subject}, verified" + (f", signed with the key {found.signed_by}" if found.signed_by else ""),
            state="ok",
        )
    else:
        say(f"{subject}, NOT verified", state="problem")
    for problem in found.problems:
        say(f"  {one_line(problem.file)}: {one_line(problem.message)}")
    if found.more_problems:
        say(f"  and {counted(found.more_problems, 'more problem')}")
    print_notes([*([_erasure(found.erased)] if found.erased else []), *found.notes])
    return int(not found.intact)


def _verify(source: str, keys: Sequence[str]) -> "Verification":
    if evidence.is_folder(source):
        return evidence.verify_folder(source, current_settings(), keys)
    try:
        return evidence.verify_run(open_client(), source, keys)
    except NotFound:
        if os.path.isdir(source):
            return evidence.verify_folder(source, current_settings(), keys)
        raise


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--exit-code", is_flag=True, help="Exit 1 if they differ.")
@json_option
@fleet_options
def diff(a: str, b: str, exit_code: bool, as_json: bool) -> int:
    """Say which identity of two finished runs differs first, then which nodes and loop items.

    A and B are run ids, or folders that `export` wrote.
    """
    found = open_client().diff(a, b)
    if as_json:
        print_json(found)
    elif found.same:
        say(f"Runs {found.runs[0]} and {found.runs[1]} are the same in all six identities.")
    else:
        say(
            f"The first to differ is the {found.first} fingerprint."
            if found.first
            else "Only the outcomes differ."
        )
        rows = [*found.identities.items(), ("outcomes", ", ".join(found.outcomes))]
        rows += [
            (name, ", ".join(ports))
            for name, ports in (("inputs", found.inputs), ("outputs", found.outputs))
            if ports
        ]
        print_table([], rows, indent="  ")
        print_rows("Definitions", [(name, ", ".join(fields)) for name, fields in found.nodes.items()])
        print_rows(
            "Operations",
            [
                (
                    one.operation,
                    _aspects(one.differs, one.states),
                    "" if one.item is None else brief(one.item, 100),
                )
                for one in found.operations
            ],
        )
    return int(exit_code and not found.same)


def _aspects(differs: list[str], states: tuple[str | None, str | None]) -> str:
    if None in states:
        return f"only in {'A' if states[0] else 'B'}"
    return ", ".join(f"{states[0]} to {states[1]}" if aspect == "state" else aspect for aspect in differs)


@click.command()
@click.argument("source", metavar="ID|DIR")
@click.argument("subject", metavar="[NODE|OUTPUT]", required=False)
@click.option("--output", metavar="NAME", help="One of the run's outputs, even if a node has the same name.")
@json_option
@fleet_options
def explain(source: str, subject: str | None, output: str | None, as_json: bool) -> None:
    """Say where an output came from, or why a node ran, was skipped, was never reached or used the cache.

    NODE may name a loop's item, as in 'each[3]/pay'.
    """
    name = output if subject is None else subject
    if name is None or (subject is not None and output is not None):
        raise click.UsageError("name one node or one output")
    if evidence.is_folder(source):
        found = evidence.explain_folder(source, name, is_output=output is not None)
    else:
        found = open_client().run(source).explain(name, is_output=output is not None)
    if as_json:
        print_json(found)
    else:
        _print_explanation(found)


def _print_explanation(found: "Explanation") -> None:
    if found.output is not None:
        made = f"{found.digest}, from {found.operation}" if found.digest else "not produced"
        say(f"output {found.output}: {made}")
    say(f"{found.operation}: {found.state}", state=found.state)
    for sentence in found.why:
        say(f"  {one_line(sentence)}")
    print_rows(
        "Attempts",
        [
            (a.attempt, a.ending or "RUNNING", a.worker, moment(a.started), a.error or "")
            for a in found.attempts
        ],
    )
    if found.items:
        print_rows("Iterations", [(f"{count:,}", fate) for fate, count in found.items.counts.items()])
        print_rows("Among them", list(found.items.notable.items()))
    identities = [
        *((f"output {port}", digest) for port, digest in found.outputs.items()),
        *((f"artifact {one['id']} ({one['access']})", one["digest"]) for one in found.artifacts),
        ("effect", found.effect and "{status}, {guarantee}, key {key}".format_map(found.effect)),
        *((name, getattr(found, name)) for name in ("step", "execution", "code", "inputs", "environment")),
        ("cache key", found.cache and found.cache.get("key")),
        ("plan", found.plan),
        ("graph", found.graph),
    ]
    print_rows("Identities", [row for row in identities if row[1]])
    print_rows(
        "Upstream",
        [
            (
                u.operation,
                u.state,
                f"from {u.reused}" if u.reused else f"attempt {u.attempt}",
                f"feeds {u.feeds}",
            )
            for u in found.upstream
        ],
    )


@click.command()
@click.argument("run_id", metavar="ID")
@click.argument("output")
@click.argument("destination", metavar="DEST")
@click.option("--overwrite", is_flag=True, help="Replace a destination that holds something else.")
@click.option("--raw", is_flag=True, help="Write a text or binary output's own bytes, and not JSON.")
@json_option
@fleet_options
def promote(run_id: str, output: str, destination: str, overwrite: bool, raw: bool, as_json: bool) -> None:
    """Verify a run, then copy one output or artifact to a file or URL, atomically and on record."""
    done = open_client().run(run_id).promote(output, destination, overwrite=overwrite, raw=raw)
    if as_json:
        print_json(done)
        return
    say(f"Promoted {output} of run {run_id} to {done.destination}.")
    rows = [
        ("source", done.source_digest),
        ("destination", done.destination_digest),
        (done.decision, done.reason),
    ]
    print_table([], rows, indent="  ")


def _erasure(erased: "Erasure") -> str:
    what = f"{counted(erased.values, 'value')} and {counted(erased.texts, 'text')}"
    return f"{erased.by} erased {what} at {moment(erased.time)}" + (
        f": {erased.reason}" if erased.reason else ""
    )
