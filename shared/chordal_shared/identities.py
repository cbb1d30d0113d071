"""Digests, run ids and idempotency keys."""

import hashlib
import re
from collections.abc import Mapping

import msgspec

from chordal_shared.errors import Refused
from chordal_shared.values import describe

DIGEST_ALGORITHMS = ("sha256", "sha384", "sha512")
"""Those that a document may use for an artifact or a subworkflow."""
_RUN_ID = re.compile(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,200}")


def digest(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def key_scope(workflow: str, inputs: Mapping[str, bytes]) -> str:
    """What sets a run's keys apart from those of another run with the same id. `inputs` are JSON texts."""
    return digest(workflow.encode() + b"\0" + canonical_inputs(inputs))[-24:]


def canonical_inputs(inputs: Mapping[str, bytes]) -> bytes:
    """The inputs as one JSON text, in which the order of a map's keys makes no difference."""
    decoded = {
        name: msgspec.json.decode(text) if b"{" in text else msgspec.Raw(text)
        for name, text in inputs.items()
    }
    return msgspec.json.encode(decoded, order="sorted")


def key_seed(namespace: str, first_run_id: str, operation: str, generation: int = 0, scope: str = "") -> str:
    seed = f"{namespace}\0{first_run_id}\0{operation}\0{generation}"
    return f"{seed}\0{scope}" if scope else seed


def idempotency_key(seed: str, *parts: object) -> str:
    """32 hex digits, short enough for the reference field of most remote systems."""
    # Lengths keep ("ab", "c") apart from ("a", "bc").
    text = seed + "".join(f"\0{len(str(part))}:{part}" for part in parts)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def check_group(group: str) -> str:
    if not isinstance(group, str) or not _RUN_ID.fullmatch(group):
        problem = "must be 1 to 200 characters, with no control characters"
        raise Refused(f"group {describe(group)} {problem}", code="CH-1110")
    return str.__str__(group)


def check_run_id(run_id: str) -> str:
    if not isinstance(run_id, str) or not _RUN_ID.fullmatch(run_id):
        raise Refused(f"run id {describe(run_id)} must be 1 to 200 characters, with no control characters")
    return str.__str__(run_id)
