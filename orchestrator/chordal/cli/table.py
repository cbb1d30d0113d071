"""Every command and backend, with its lane. `chordal version` prints this, and the docs are checked by it."""

from typing import Literal, NamedTuple

Lane = Literal["stable", "experimental", "simulated", "internal", "unreleased"]


class Entry(NamedTuple):
    name: str
    target: str
    """`module:attribute` under `chordal.cli`. It is imported only when the command is used."""
    lane: Lane
    summary: str


SECTIONS: dict[str, list[Entry]] = {
    "Write": [
        Entry("init", "project:init", "stable", "Start a working project."),
        Entry("validate", "documents:validate", "stable", "Check documents."),
        Entry("plan", "documents:plan", "stable", "Show operations, chords and guarantees, or draw them."),
        Entry("simulate", "simulate:simulate", "stable", "Try a workflow with scripted steps."),
        Entry("sign", "sign:sign", "stable", "Sign a document, or check its signature."),
        Entry("keygen", "sign:keygen", "stable", "Make a key to sign with."),
    ],
    "Run": [
        Entry("run", "run:run", "stable", "Run a workflow."),
        Entry("carry", "run:carry", "internal", "Keep local workers going for a detached run."),
        Entry("up", "services:up", "stable", "Keep a local Redis, workers and Flower going."),
        Entry("worker", "services:worker", "stable", "Serve steps."),
        Entry("reconciler", "services:reconciler", "stable", "Fire timers and recover lost work."),
    ],
    "Look": [
        Entry("runs", "inspect:runs", "stable", "List runs."),
        Entry("status", "inspect:status", "stable", "Show where a run stands."),
        Entry("wait", "run:wait", "stable", "Wait until a run ends or is held."),
        Entry("trace", "inspect:trace", "stable", "Show a run's events."),
        Entry("logs", "inspect:logs", "stable", "Show what a run's steps logged."),
        Entry("inbox", "decisions:inbox", "stable", "List decisions that wait for a person."),
        Entry("effects", "effects:effects", "stable", "List unsettled effects."),
    ],
    "Steer": [
        Entry("cancel", "control:cancel", "stable", "Stop runs for good."),
        Entry("pause", "control:pause", "stable", "Start no more steps of some runs."),
        Entry("resume", "control:resume", "stable", "Let paused runs go on, or carry on one that failed."),
        Entry("signal", "decisions:signal", "stable", "Send a run an event."),
        Entry("decide", "decisions:decide", "stable", "Answer a human node."),
        Entry("resolve", "effects:resolve", "stable", "Say what became of an unknown effect."),
        Entry("attest", "effects:attest", "stable", "Say that a host or a worker is gone for good."),
    ],
    "Evidence": [
        Entry("export", "evidence:export", "stable", "Write a run's bundle to a folder, and sign it."),
        Entry("verify", "evidence:verify", "stable", "Check a bundle's digests, signature and story."),
        Entry("diff", "evidence:diff", "stable", "Say where two runs differ."),
        Entry("explain", "evidence:explain", "stable", "Say where an output came from, or why a node ran."),
        Entry("promote", "evidence:promote", "stable", "Copy a verified output to where it is used."),
        Entry("gc", "retention:gc", "stable", "Remove old evidence, or erase a run's values."),
        Entry("fork", "reuse:fork", "stable", "Carry a run on with changed inputs or a changed document."),
        Entry("replay", "reuse:replay", "stable", "Run a run's steps again, with no effects, and compare."),
    ],
    "Operate": [
        Entry("doctor", "doctor:doctor", "stable", "Find what would keep runs from finishing."),
        Entry("adopt", "adopt:adopt", "stable", "Hand the store to this ledger from one that is lost."),
        Entry("config", "about:config", "stable", "Show each setting and where it came from."),
        Entry("history", "inspect:history", "stable", "List what operators did."),
        Entry("shell", "about:shell", "stable", "Open a Python prompt with a client."),
        Entry("completion", "about:completion", "stable", "Print the script for shell completion."),
        Entry("flower", "flower:flower", "stable", "Serve Flower, with run pages, an API and metrics."),
        Entry("schedule", "schedule:schedule", "stable", "Run a workflow at set times."),
        Entry("health", "health:health", "stable", "Check that this host's worker or reconciler is at work."),
        Entry("version", "about:version", "stable", "Show the version, and how settled each part is."),
    ],
}  # fmt: skip
COMMANDS = {entry.name: entry for entries in SECTIONS.values() for entry in entries}

BACKENDS: dict[str, Lane] = {
    "python": "stable",
    "chordal.shell": "stable",
    "chordal.http": "stable",
    "chordal.postgres": "stable",
    "chordal.file": "stable",
    "chordal.s3": "stable",
    "chordal.smtp": "stable",
    "chordal.container": "experimental",
    "chordal.inference": "experimental",
}
