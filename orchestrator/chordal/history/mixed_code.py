"""Whether a run's steps were run by more than one version of the same code."""

from collections import defaultdict
from itertools import chain, islice, product

import msgspec

from chordal.history.view import RunView
from chordal_shared.ledger import steps
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.fields import is_operation
from chordal_shared.model.operation_id import node_of
from chordal_shared.model.records import NO_VALUE

_MOST_SCANNED, _MOST_SCANNED_WHILE_GOING = 20_000, 1000
"""The status of a run that is going may be asked for again and again."""
_MOST_NODES = 1000
_MOST_PAIRS = 5000


class _Code(msgspec.Struct, gc=False):
    """As much of an `Operation` as is needed here."""

    code_digest: str | None = None
    reused: str | None = None
    sub_call: msgspec.Raw = NO_VALUE


_decode = msgspec.json.Decoder(_Code).decode


def mixed_code(ledger: Ledger, view: RunView, *, is_going: bool) -> dict[str, list[str]]:
    """Each step of which the run used several versions, with their code digests.

    A digest is that of a step's source file. So a step also counts if it ran once, and another step of the
    run came from a different version of the same file. Of a large run only the top-level nodes and a
    sample of the rest are read.
    """
    examples: dict[tuple[str, str], str] = {}
    nodes = list(islice(view.sparse_program.plan.graphs[0].nodes, _MOST_NODES))
    sample = islice(view.all_fields(), _MOST_SCANNED_WHILE_GOING if is_going else _MOST_SCANNED)
    for name, text in chain(zip(nodes, view.fields(nodes), strict=True), sample):
        if (
            text
            and is_operation(name)
            and (op := _decode(text)).code_digest
            and not (op.sub_call or op.reused)
        ):
            examples.setdefault((node_of(name), op.code_digest), name)
    digests = sorted({digest for _, digest in examples})
    if len(digests) < 2:
        return {}
    first = sorted(examples.items(), key=lambda example: example[0][0])[:_MOST_NODES]
    used = {(view.sparse_program.locate(name).node.impl or "", digest) for (_, digest), name in first}
    others = list(islice(product(sorted({step for step, _ in used}), digests), _MOST_PAIRS))
    versions = defaultdict(list)
    for step, digest in sorted(used.union(steps.known_code(ledger, others))):
        versions[step].append(digest)
    return {step: own for step, own in versions.items() if len(own) > 1}
