"""Finds the files that a run's record refers to, and writes out those that are in the store."""

import stat
import time
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO

import msgspec

from chordal.evidence.publication import checked_chunks
from chordal.history.files import OperationFiles
from chordal.history.view import RunView
from chordal.history.view_snapshot import transaction_over
from chordal.rules.graph_index import OperationRef
from chordal.web.step_details import locate
from chordal_shared.files.reference import MARK, FileRef, Member, member_ref
from chordal_shared.model.events import FactsEvent
from chordal_shared.model.facts import artifact_records, own_facts
from chordal_shared.model.fields import is_operation
from chordal_shared.model.records import BLOB_MARK, Operation
from chordal_shared.settings import mask_url
from chordal_shared.steps.builtin import LIST_FILES
from chordal_shared.store.files import FileStore

_MARKS = (MARK.decode(), BLOB_MARK.decode())
_PASSING_ON = ("loop", "subworkflow", "source", "sink")


class RunFile(msgspec.Struct, frozen=True):
    """A `File`, a `Folder` or an artifact. It can be downloaded only if it has no `place`."""

    name: str
    kind: str
    """`file`, `folder` or `artifact`."""
    size: int | None
    digest: str
    operation: str
    """Empty for a file that the run was given."""
    use: str
    """`made` or `read`, `input` if it was given or listed, or `output` if the run made and returned it."""
    place: str | None
    """Where it lies, if not in the store."""


def files_of(view: RunView, store: FileStore | None) -> list[RunFile]:
    """The run's inputs, what each step made, and the artifacts that were read or written."""
    if view.erased:
        return []
    reader, result = OperationFiles(transaction_over(view)), view.result()
    returned = set(reader.in_ports(result.outputs if result else None))
    found = [("", "input", ref) for ref in reader.in_ports(view.head.inputs)]
    givers = []
    texts = {
        name: text
        for name, text in view.all_fields()
        if (_MARKS[0] in text or _MARKS[1] in text) and is_operation(name)
    }
    for name, text in texts.items():
        if (ref := locate(view, name)).node.type not in _PASSING_ON:
            op = msgspec.json.decode(text, type=Operation)
            givers.append((ref, op, reader.in_ports(op.outputs)))
    times = Counter([*(file for _, _, file in found), *(file for _, _, given in givers for file in given)])
    for ref, op, given in givers:
        # Working out a step's inputs is slow, and only a file that comes twice can have been passed on.
        taken = _taken(reader, ref, op) if any(times[file] > 1 for file in given) else []
        for use, file in _brought(ref, given, taken):
            found.append((ref.id, "output" if use == "made" and file in returned else use, file))
    return [*_described(found, store), *_artifacts(view)]


def files_at(view: RunView, name: str, store: FileStore | None) -> list[RunFile]:
    """Those that one operation took and made."""
    return _described([(name, use, ref) for use, ref in _refs_at(view, name)], store)


def stored_file(
    view: RunView, name: str, digest: str, file_name: str, store: FileStore | None
) -> FileRef | None:
    """The reference, if that operation has it, the store made it, and it lies in the store."""
    refs = (ref for _, ref in _refs_at(view, name) if (ref.digest, ref.name) == (digest, file_name))
    return next((ref for ref in refs if ref.place is None and store and store.is_genuine(ref)), None)


def write_file(ref: FileRef, store: FileStore, out: IO[bytes]) -> None:
    """Raises at the end if the content was not what its digest says."""
    for chunk in checked_chunks(ref, store):
        out.write(chunk)


def write_folder(folder: FileRef, members: Iterable[Member], store: FileStore, out: IO[bytes]) -> None:
    """Writes a zip archive. Large files are mostly compressed already, so it compresses nothing."""
    with zipfile.ZipFile(out, "w") as archive:
        for member in members:
            is_folder = not member.digest and member.link is None
            entry = zipfile.ZipInfo(f"{folder.name}/{member.path}{'/' * is_folder}", time.localtime()[:6])
            kind = stat.S_IFREG if member.digest else stat.S_IFDIR if is_folder else stat.S_IFLNK
            entry.external_attr = (kind | (0o644 if member.digest and not member.executable else 0o755)) << 16
            entry.file_size = member.size
            with archive.open(entry, "w") as file:
                if member.digest:
                    write_file(member_ref(folder, member), store, file)
                else:
                    file.write((member.link or "").encode())


def _refs_at(view: RunView, name: str) -> list[tuple[str, FileRef]]:
    if view.erased:
        return []
    reader = OperationFiles(transaction_over(view))
    if not name:
        return [("input", ref) for ref in reader.in_ports(view.head.inputs)]
    ref, op = locate(view, name), view.get(name, Operation) or Operation()
    taken = _taken(reader, ref, op)
    return [*_brought(ref, reader.in_ports(op.outputs), taken), *(("read", file) for file in taken)]


def _taken(reader: OperationFiles, ref: OperationRef, op: Operation) -> list[FileRef]:
    kept = op.sub_call.inputs if op.sub_call else op.received
    return reader.taken(ref, op) if kept is None and op.attempt else reader.in_ports(kept)


def _brought(ref: OperationRef, given: list[FileRef], taken: list[FileRef]) -> list[tuple[str, FileRef]]:
    """The files among an operation's outputs that it did not merely pass on, each with its use."""
    use, passed_on = "input" if ref.node.impl == LIST_FILES else "made", set(taken)
    return [(use, file) for file in given if file not in passed_on]


def _described(found: Iterable[tuple[str, str, FileRef]], store: FileStore | None) -> list[RunFile]:
    """Leaves out data that only has the shape of a file."""
    return [
        RunFile(ref.name, ref.kind, ref.size, ref.digest, name, use, ref.place and mask_url(ref.place))
        for name, use, ref in dict.fromkeys(found)
        if store and store.is_genuine(ref)
    ]


def _artifacts(view: RunView) -> Iterator[RunFile]:
    if not any(graph.artifacts for graph in view.sparse_program.plan.graphs):
        return
    latest = {}
    for line in view.events(mentioning=FactsEvent.NAME):
        for one in artifact_records(own_facts(line).artifacts) if line.event == FactsEvent.NAME else ():
            use, place = "read" if one["access"] == "read" else "made", mask_url(str(one.get("uri")))
            size = one["size"] if isinstance(one.get("size"), int) else None
            latest[line.operation, one["id"], use] = RunFile(
                one["id"], "artifact", size, one["digest"], line.operation, use, place
            )
    yield from latest.values()
