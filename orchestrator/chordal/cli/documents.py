"""Commands that read a document and need no server."""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

import click

from chordal.cli.options import F, current_settings, json_option, steps_option
from chordal.cli.output import counted, print_json, print_table, say, tell
from chordal.engine.sources import read_document
from chordal.language.document.limits import DocumentLimits

if TYPE_CHECKING:
    from chordal.language.planning.outline import Outline
    from chordal_shared.steps.registry import Registry


def _formats(*others: str) -> Callable[[F], F]:
    """`--format NAME`, and `--NAME` for short."""

    def add(command: F) -> F:
        for name in others:
            command = click.option(f"--{name}", is_flag=True, help=f"Short for --format {name}.")(command)
        choice = click.Choice(["text", "json", *others])
        return json_option(click.option("--format", "form", type=choice, help="[default: text]")(command))

    return add


def _chosen(form: str | None, **flags: bool) -> str:
    chosen = {name for name, given in flags.items() if given} | ({form} if form else set())
    if len(chosen) > 1:
        raise click.UsageError(f"choose one format, not {' and '.join(sorted(chosen))}")
    return chosen.pop() if chosen else "text"


def import_steps(steps: Sequence[str]) -> "Registry":
    """With every built-in step. What the modules print cannot spoil the report."""
    from chordal_shared.settings import Settings
    from chordal_shared.steps.registry import load_steps

    with redirect_stdout(sys.stderr):
        return load_steps(steps, Settings())


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(readable=False))
@_formats("sarif")
def validate(files: Sequence[str], form: str | None, as_json: bool, sarif: bool) -> int:
    """Report every finding in the documents, with its code, file, line and column.

    Exits 0 if they are valid, 1 if one is not, and 2 if the tool failed.
    """
    from chordal.language.findings import errors_in
    from chordal.language.validation import output
    from chordal.language.validation.validator import validate_documents

    write = {"text": output.as_text, "json": output.as_json, "sarif": output.as_sarif}
    form = _chosen(form, json=as_json, sarif=sarif)
    limits = DocumentLimits.of(current_settings())
    sources = {file: read_document(file, limits.max_document_bytes)[0] for file in files}
    findings = validate_documents(sources, limits)
    say(write[form](findings))
    return 1 if errors_in(findings) else 0


@click.command()
@click.argument("file", type=click.Path(readable=False))
@steps_option
@_formats("mermaid", "dot")
def plan(file: str, steps: Sequence[str], form: str | None, as_json: bool, mermaid: bool, dot: bool) -> None:
    """Show a workflow's operations, chords, guarantees and fingerprints, or draw it.

    Give --steps to include what the steps' own code declares, such as probes.
    """
    from chordal.language.planning import diagrams
    from chordal.language.planning.outline import outline
    from chordal.language.planning.planner import plan_document

    form = _chosen(form, json=as_json, mermaid=mermaid, dot=dot)
    limits = DocumentLimits.of(current_settings())
    planned = plan_document(read_document(file, limits.max_document_bytes)[0], location=file, limits=limits)
    for finding in planned.warnings:
        tell(str(finding))
    if form in ("mermaid", "dot"):
        say((diagrams.mermaid if form == "mermaid" else diagrams.dot)(planned.plan).rstrip())
    elif form == "json":
        print_json(outline(planned.plan, import_steps(steps)))
    else:
        _print_outline(outline(planned.plan, import_steps(steps)))


def _print_outline(outline: "Outline") -> None:
    def named(workflow: str, node: str) -> str:
        return node if workflow == outline.workflow else f"{workflow}: {node}"

    say(f"{outline.workflow}: {counted(len(outline.operations), 'operation')}\n")
    rows = [
        (
            named(op.workflow, op.node),
            op.type,
            op.impl,
            op.queue,
            op.guarantee and op.guarantee + " *" * (not op.inspected),
            ", ".join(op.effects or ()) or None,
            _some([*op.after, *(f"in each of {loop}" for loop in op.loops)]) or None,
        )
        for op in outline.operations
    ]
    print_table(["node", "type", "step", "queue", "guarantee", "effects", "after"], rows)
    if any(op.inspected is False for op in outline.operations):
        say("* By the document alone: no module given with --steps has this step.")
    say(
        "\nChords, unless their steps prove quick enough to share a task:"
        if outline.chords
        else "\nChords: none"
    )
    for chord in outline.chords:
        header = f"iterations of {chord.header[0]}" if len(chord.header) == 1 else _some(chord.header)
        say(
            f"  {header} -> {named(chord.workflow, chord.body)}"
            + (f", if {chord.only_if}" if chord.only_if else "")
        )
    say("\nFingerprints:")
    print_table([], outline.fingerprints.items(), indent="  ")
    if outline.warnings:
        say()
    for warning in outline.warnings:
        say(f"warning: {warning}", state="note")


def _some(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
