"""Commands that read a document and need no server."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import click

from chordal.cli.options import (
    PATH,
    F,
    combined,
    current_settings,
    import_steps,
    offline_command,
    steps_option,
    wants_json,
)
from chordal.cli.output import echo, echo_err, plural, print_json, print_section, print_table, show
from chordal.cli.references import find_document, with_own_steps
from chordal.engine.sources import draft_of, read_document
from chordal.language.document.limits import DocumentLimits
from chordal.language.findings import DocumentFinding, errors_in
from chordal.language.validation import output
from chordal.language.validation.validator import validate_documents
from chordal_shared.errors import Refused

if TYPE_CHECKING:
    from chordal.language.planning.outline import Outline


def _format_options(*others: str) -> Callable[[F], F]:
    """Adds `--format NAME`, and `--NAME` for short."""
    choice = click.Choice(["text", "json", *others])
    return combined(
        click.option("--format", "form", type=choice, help="[default: text]"),
        *(click.option(f"--{name}", is_flag=True, help=f"Short for --format {name}.") for name in others),
    )


def _chosen_format(form: str | None, **flags: bool) -> str:
    chosen = {name for name, given in {**flags, "json": wants_json()}.items() if given}
    chosen |= {form} if form else set()
    if len(chosen) > 1:
        raise click.UsageError(f"choose one format, not {' and '.join(sorted(chosen))}")
    return chosen.pop() if chosen else "text"


@offline_command
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=PATH)
@_format_options("sarif")
def validate(files: Sequence[str], form: str | None, sarif: bool) -> int:
    """Report every finding in the documents, with its code, file, line and column.

    Exits 0 if they are valid, 1 if one is not, and 2 if the tool failed.
    """
    write = {"text": output.as_text, "json": output.as_json, "sarif": output.as_sarif}
    form = _chosen_format(form, sarif=sarif)
    limits = DocumentLimits.of(current_settings())
    sources, findings = {}, list[DocumentFinding]()
    for file in files:
        try:
            sources[file] = read_document(find_document(file), limits.max_document_bytes)[0]
        except Refused as refusal:
            if not isinstance(found := getattr(refusal, "findings", None), tuple):
                raise
            findings += found
    findings += validate_documents(sources, limits)
    echo(write[form](findings))
    return 1 if errors_in(findings) else 0


@offline_command
@click.argument("file", type=PATH)
@steps_option
@_format_options("mermaid", "dot")
def plan(file: str, steps: Sequence[str], form: str | None, mermaid: bool, dot: bool) -> None:
    """Show a workflow's operations, chords, guarantees and fingerprints, or draw it.

    Give --steps to include what the steps' own code declares, such as probes.
    """
    from chordal.language.planning import diagrams
    from chordal.language.planning.outline import outline
    from chordal.language.planning.planner import plan_document

    form = _chosen_format(form, mermaid=mermaid, dot=dot)
    limits = DocumentLimits.of(current_settings())
    steps = with_own_steps(steps, file)
    if (draft := draft_of(find_document(file))) is not None:
        planned = draft.plan(limits)
    else:
        planned = plan_document(
            read_document(file, limits.max_document_bytes)[0], location=file, limits=limits
        )
    for finding in planned.warnings:
        echo_err(str(finding))
    if form in ("mermaid", "dot"):
        echo((diagrams.mermaid if form == "mermaid" else diagrams.dot)(planned.plan).rstrip())
    elif form == "json":
        print_json(outline(planned.plan, import_steps(steps)))
    else:
        _print_outline(outline(planned.plan, import_steps(steps)))


@offline_command
@click.argument("reference", metavar="FILE:NAME")
@click.option(
    "-o", "--out", type=click.Path(dir_okay=False), help="Write here, with its subworkflows beside it."
)
def compile(reference: str, out: str | None) -> None:
    """Print the HarnessXML document that a workflow written in Python compiles to."""
    if (draft := draft_of(find_document(reference))) is None:
        raise Refused(f"{reference} is no workflow in Python; write FILE:NAME or MODULE:NAME")
    draft.validate()
    if out:
        files = [str(path) for path in draft.save(out)]
        show({"files": files}, f"Wrote {', '.join(files)}.")
        return
    children = {name: source.decode() for name, source in draft.children}
    show(
        {"document": draft.source.decode(), "subworkflows": children},
        lambda _: click.echo(draft.source, nl=False),
    )
    if children and not wants_json():
        echo_err(f"note: it calls {', '.join(children)}; give --out to write those too")


def _print_outline(outline: "Outline") -> None:
    def named(workflow: str, node: str) -> str:
        return node if workflow == outline.workflow else f"{workflow}: {node}"

    echo(f"{outline.workflow}: {plural(len(outline.operations), 'operation')}\n")
    rows = [
        (
            named(op.workflow, op.node),
            op.type,
            op.impl,
            op.queue,
            op.guarantee and op.guarantee + " *" * (not op.inspected),
            ", ".join(op.effects or ()) or None,
            _first_few([*op.after, *(f"in each of {loop}" for loop in op.loops)]) or None,
        )
        for op in outline.operations
    ]
    print_table(["node", "type", "step", "queue", "guarantee", "effects", "after"], rows)
    if any(op.inspected is False for op in outline.operations):
        echo("* By the document alone: no module given with --steps has this step.")
    if terms := [(named(op.workflow, op.node), each) for op in outline.operations for each in op.terms]:
        print_section("Retries, limits and approvals", terms)
    caveat = "unless their steps prove quick enough to share a task"
    echo(f"\nChords, {caveat}:" if outline.chords else "\nChords: none")
    for chord in outline.chords:
        header = f"iterations of {chord.header[0]}" if len(chord.header) == 1 else _first_few(chord.header)
        condition = f", if {chord.only_if}" if chord.only_if else ""
        echo(f"  {header} -> {named(chord.workflow, chord.body)}{condition}")
    print_section("Fingerprints", list(outline.fingerprints.items()))
    if outline.warnings:
        echo()
    for warning in outline.warnings:
        echo(f"warning: {warning}", state="note")


def _first_few(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
