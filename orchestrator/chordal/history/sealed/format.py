"""A bundle's files and the shape of their lines. `docs/reference/bundle-format.md` describes them.

A line of `events.jsonl` is a `model.events.EventLine`.
"""

from typing import Any

import msgspec
from msgspec import Raw

from chordal_shared.errors import ChordalError
from chordal_shared.model.events import Given
from chordal_shared.model.records import NO_VALUE, Record

BUNDLE_FORMAT = 1

MANIFEST = "manifest.json"
CHECKSUM = "manifest.sha256"
SIGNATURE = "manifest.sig"
DOCUMENT = "document.hxml"
SUBWORKFLOWS = "subworkflows.jsonl"
PLAN = "plan.json"
EVENTS = "events.jsonl"
RECORDS = "records.jsonl"
VALUES = "values.jsonl"
ATTEMPTS = "attempts.jsonl"
EFFECTS = "effects.jsonl"
LINEAGE = "lineage.jsonl"
STORED = "files"
"""An export's folder of the run's stored files, each of which is named after its digest."""

INDEXES = (ATTEMPTS, EFFECTS, LINEAGE)
OPTIONAL = (SUBWORKFLOWS, VALUES, ATTEMPTS, EFFECTS)
CONTENTS = (DOCUMENT, SUBWORKFLOWS, PLAN, EVENTS, RECORDS, VALUES, *INDEXES)


def stored_name(digest: str) -> str:
    return f"{STORED}/{digest.removeprefix('sha256:')}"


class Damaged(ChordalError):
    """A bundle's file is missing, or is not what its manifest says."""

    code = "CH-5001"
    exit_status = 1


class FileDigest(Record, frozen=True):
    digest: str
    bytes: int


class Erasure(Record, frozen=True):
    """Who erased a run, and how many values and texts were removed."""

    by: Given
    time: float
    values: int
    texts: int
    previous_manifest: str
    reason: Given = None


class Signer(Record, frozen=True):
    algorithm: str
    key_id: str
    public_key: str


class SecondReceipt(Record, frozen=True):
    """A conflict, as an exported bundle lists it."""

    operation: str
    attempt: int
    key: str
    holder: str
    acknowledged: str | None = None


class Promotion(Record, frozen=True):
    """The record of one attempt to promote an output."""

    run: str
    output: str
    source_digest: str
    destination: str
    decision: str
    reason: str
    status: str
    by: Given
    time: float
    destination_digest: str | None = None
    problem: str | None = None
    files: int | None = None
    """How many files were published, if the destination is a folder."""
    owns_folder: bool = False
    """That folder held nothing else."""


class Manifest(Record, frozen=True):
    format: int
    run: str
    namespace: str
    workflow: str
    outcome: str
    submitted: float
    ended: float
    fingerprints: dict[str, str]
    outputs: dict[str, str]
    files: dict[str, FileDigest]
    first_run: str | None = None
    refers_to: tuple[str, ...] = ()
    erased: Erasure | None = None
    conflicts: tuple[SecondReceipt, ...] = ()
    promotions: tuple[Promotion, ...] = ()
    signer: Signer | None = None


class RecordLine(msgspec.Struct, gc=False):
    field: str
    value: Raw


class SubworkflowLine(Record, frozen=True):
    graph: int
    base64: bytes


class ValueLine(msgspec.Struct, omit_defaults=True, gc=False):
    """A large value. With no `value`, it is among the store's blobs."""

    digest: str
    value: Raw = NO_VALUE


class AttemptLine(msgspec.Struct, omit_defaults=True, gc=False):
    operation: str
    attempt: int
    worker: str
    task: str | None
    started: int
    ended: int = 0
    ending: str = ""
    seconds: float | None = None
    error: str | None = None


class EffectLine(Record, frozen=True):
    operation: str
    key: str
    guarantee: str
    status: str
    attempt: int
    target: str | None = None
    verdicts: tuple[str, ...] = ()
    settled_by: str | None = None
    receipt: dict[str, str] | None = None


class LineageLine(msgspec.Struct, omit_defaults=True, gc=False):
    operation: str
    state: str
    attempt: int = 0
    execution: str | None = None
    outputs: dict[str, str] | None = None
    sources: list[str] | None = None
    artifacts: Any = None
    """This and the next two are copied from `facts` events. `model.facts` has their types."""
    environment: Any = None
    cache: Any = None
    reused: dict[str, Any] | None = None
