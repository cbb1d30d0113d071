"""Notices, by their times, changes to the paths of which an ended run has no digest.

Those are files that a step named in plain text, and the folders in which it found files. `content` checks
every `File` and `Folder`.
"""

import os
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from chordal.history.files import OperationFiles
from chordal.history.view import RunView
from chordal.rules.graph_index import OperationRef
from chordal.rules.transaction import Transaction
from chordal_shared.cache import files
from chordal_shared.cache.keys import texts_of
from chordal_shared.model.operation_id import stable_id
from chordal_shared.model.prior_results import FileUse, NamedFile, PriorResult
from chordal_shared.model.records import Operation

_LOG_PRECISION = 0.001
_WITH_A_PATH: dict[FileUse, FileUse] = {"only": "both"}
_WITH_A_STEP_S_PATH: dict[FileUse, FileUse] = {"only": "makes", "both": "makes", "takes": "none"}
"""How far a step that also names a file in text is known by its content, if another step may write that."""


def clock_skew(ledger_time: Callable[[], float]) -> float:
    """How far this host's clock is ahead of the ledger's. Zero unless one round trip proves a difference."""
    before = time.time()
    now = ledger_time()
    return min(max(0.0, before - now), time.time() - now)


class NamedFiles:
    """The paths as this process sees them. All times here are on the ledger's clock; see `clock_skew`."""

    def __init__(self, view: RunView, ended: Transaction, by_digest: OperationFiles, skew: float) -> None:
        self._run_id, (began, end) = view.id, view.times()
        self._began, self._end = began or 0.0, end or 0.0
        self._tx, self._by_digest, self._skew = ended, by_digest, skew
        self._status = cache(files.status_of)
        self._in_nodes: dict[int, list[str]] = {}
        self._in_large_values: dict[int, tuple[Any, list[str]]] = {}

    def forget_stale(
        self,
        priors: dict[str, PriorResult],
        steps: list[tuple[OperationRef, Operation]],
        ended_at: Mapping[str, float],
    ) -> None:
        """Drops each result with a file that has changed since the last step to name that file ended."""
        given = {ref.id: self._returned_by(op) for ref, op in steps}
        named = {ref.id: given[ref.id].union(self._named_by(ref, op)) for ref, op in steps}
        returned = set[str]().union(*given.values())
        last_use: dict[str, float] = {}
        for ref, op in steps:
            # A step whose result was inherited last saw its files in the run where it ran.
            prior = priors.get(stable_id(ref.id)) if op.reused not in (None, "cache") else None
            seen = {file.path: file.last_used for file in prior.files} if prior else {}
            ended = ended_at.get(ref.id, 0.0) + _LOG_PRECISION
            for path in named[ref.id]:
                last_use[path] = max(last_use.get(path, 0.0), seen.get(path, ended))
        for ref, op in steps:
            prior = priors.get(name := stable_id(ref.id))
            # The cache checks its own, by content.
            if not prior or not prior.successes or ref.node.cache:
                continue
            paths = sorted(path for path in named[ref.id] if self._changed_at(path))
            results, listed = prior.successes, [file for file in prior.files if file.is_listed]
            if op.reused is None and results[0].file_use == "makes":
                ended = ended_at.get(ref.id, 0.0) + _LOG_PRECISION
                listed = [NamedFile(path, ended, True) for path in self._listed_by(op, named[ref.id])]
            if op.reused is None and paths:
                is_shared = any(path in returned or self._was_written_by_the_run(path) for path in paths)
                lesser = _WITH_A_STEP_S_PATH if is_shared else _WITH_A_PATH
                own = (result for result in results if result.run == self._run_id)
                results = tuple(replace(one, file_use=lesser.get(one.file_use, one.file_use)) for one in own)
            if paths or listed:
                used = (*(NamedFile(path, last_use[path]) for path in paths), *listed)
                priors[name] = replace(prior, successes=results, files=used)
        for name, prior in priors.items():
            stale = (
                file for file in prior.files if self._changed_at(file.path, file.is_listed) > file.last_used
            )
            if changed := next(stale, None):
                priors[name] = replace(prior, successes=(), files=(), changed=changed)

    def _named_by(self, ref: OperationRef, op: Operation) -> Iterator[str]:
        node, graph = ref.node, ref.scope.graph_index.graph
        if id(node) not in self._in_nodes:
            uris = [graph.artifacts[name].uri for name, _ in node.artifacts]
            self._in_nodes[id(node)] = self._paths_in([*texts_of(node, graph), *uris])
        yield from self._in_nodes[id(node)]
        for value in self._by_digest.inputs(ref, op).values():
            yield from self._paths_in(value)

    def _returned_by(self, op: Operation) -> set[str]:
        return {
            path for stored in (op.outputs or {}).values() for path in self._paths_in(self._tx.value(stored))
        }

    def _listed_by(self, op: Operation, named: set[str]) -> list[str]:
        """The folders in which a step found files that it did not write, and the folders that it named."""
        places = [file.place for file in self._by_digest.in_ports(op.outputs) if file.place]
        found = [place for place in places if self._status(place) and not self._was_written_by_the_run(place)]
        folders = {os.path.dirname(place) for place in found if os.path.isabs(place)}
        if not folders:
            return []
        top = Path(os.path.commonpath(folders))
        folders |= {str(up) for folder in folders for up in Path(folder).parents if up.is_relative_to(top)}
        return sorted(folders.union(path for path in named if not self._changed_at(path)))

    def _paths_in(self, value: Any) -> list[str]:
        """The files and folders that a value names. A large one that every item is given is searched once."""
        if id(value) in self._in_large_values:
            return self._in_large_values[id(value)][1]
        texts = list(files.texts_in(value))
        found = [text for text in texts if self._status(text)]
        if max(len(texts), len(self._by_digest.in_value(value))) > 100:
            self._in_large_values[id(value)] = value, found
        return found

    def _was_written_by_the_run(self, path: str) -> bool:
        return self._began < self._changed_at(path, True) <= self._end + _LOG_PRECISION

    def _changed_at(self, path: str, may_be_folder: bool = False) -> float:
        """Zero if there is no such file."""
        found = self._status(path)
        return (
            found.st_ctime - self._skew if found and (may_be_folder or stat.S_ISREG(found.st_mode)) else 0.0
        )
