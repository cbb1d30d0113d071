"""Every command and backend, with its stability. `--help` and `chordal version` print this."""

from typing import Literal, NamedTuple

Stability = Literal["stable", "experimental", "simulated", "internal", "unreleased"]


class Row(NamedTuple):
    """A command: the function `name` in `commands/MODULE.py`, which is imported only when it is used."""

    name: str
    module: str
    summary: str
    stability: Stability = "stable"


SECTIONS: dict[str, list[Row]] = {
    "Write": [
        Row("init", "init", "Start a working project."),
        Row("validate", "documents", "Check documents."),
        Row("plan", "documents", "Show operations, chords and guarantees, or draw them."),
        Row("compile", "documents", "Print the document of a workflow written in Python."),
        Row("simulate", "simulate", "Try a workflow with scripted steps."),
        Row("sign", "sign", "Sign a document, or check its signature."),
        Row("keygen", "sign", "Make a key to sign with."),
    ],
    "Run": [
        Row("run", "run", "Run a workflow."),
        Row("carry", "run", "Keep local workers going for a detached run.", "internal"),
        Row("up", "services", "Keep a local Redis, workers and Flower going."),
        Row("worker", "services", "Serve steps."),
        Row("reconciler", "services", "Fire timers and recover lost work."),
    ],
    "Inspect": [
        Row("runs", "inspection", "List runs."),
        Row("status", "inspection", "Show where a run stands."),
        Row("wait", "run", "Wait until a run ends or is held."),
        Row("trace", "inspection", "Show a run's events."),
        Row("logs", "inspection", "Show what a run's steps logged."),
        Row("items", "items", "List a loop's items, or export them as CSV."),
        Row("inbox", "decisions", "List decisions that wait for a person."),
        Row("effects", "effects", "List unsettled effects."),
    ],
    "Control": [
        Row("cancel", "control", "Stop runs for good."),
        Row("pause", "control", "Start no more steps of some runs."),
        Row("resume", "control", "Let paused runs go on, or carry on one that failed."),
        Row("budget", "control", "Show or change what a run may spend."),
        Row("signal", "decisions", "Send a run an event."),
        Row("decide", "decisions", "Answer a human node."),
        Row("resolve", "effects", "Say what became of an unknown effect."),
        Row("attest", "effects", "Say that a host or a worker is gone for good."),
    ],
    "Evidence": [
        Row("export", "evidence", "Write a run's bundle to a folder, and sign it."),
        Row("verify", "evidence", "Check a bundle's digests, signature and consistency."),
        Row("diff", "evidence", "Say where two runs differ."),
        Row("explain", "evidence", "Say where an output came from, or why a node ran."),
        Row("promote", "evidence", "Copy a verified output to where it is used."),
        Row("gc", "evidence", "Remove old evidence, or erase a run's values."),
        Row("fork", "reuse", "Carry a run on with changed inputs or a changed document."),
        Row("replay", "reuse", "Run a run's steps again, with no effects, and compare."),
    ],
    "Operate": [
        Row("doctor", "doctor", "Find what would keep runs from finishing."),
        Row("backup", "backup", "Save the ledger and the store."),
        Row("restore", "backup", "Bring a fleet back from a backup."),
        Row("adopt", "adopt", "Hand the store to this ledger from one that is lost."),
        Row("config", "about", "Show each setting and where it came from."),
        Row("history", "inspection", "List what operators did."),
        Row("shell", "about", "Open a Python prompt with a client."),
        Row("completion", "about", "Print the script for shell completion."),
        Row("flower", "services", "Serve Flower, with run pages, an API and metrics."),
        Row("schedule", "schedule", "Run a workflow at set times."),
        Row("health", "health", "Check that this host's worker or reconciler is at work."),
        Row("version", "about", "Show the version, and the stability of each part."),
    ],
}
COMMANDS = {row.name: row for rows in SECTIONS.values() for row in rows}

BACKENDS: dict[str, Stability] = {
    "python": "stable",
    "chordal.shell": "stable",
    "chordal.list_files": "stable",
    "chordal.http": "stable",
    "chordal.postgres": "stable",
    "chordal.file": "stable",
    "chordal.s3": "stable",
    "chordal.smtp": "stable",
    "chordal.container": "experimental",
    "chordal.inference": "experimental",
}
