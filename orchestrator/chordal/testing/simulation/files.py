"""Files in a simulation. They are kept in a temporary store, and one that is not on this host is empty."""

import os
from functools import cache
from typing import Any

from chordal.engine.input_files import InputFiles
from chordal_shared.files.reference import FileRef, replace_refs
from chordal_shared.files.scratch import scratch_folder
from chordal_shared.files.value import File, Folder, is_only_named
from chordal_shared.store.store import Store


class SimulatedFiles(InputFiles):
    def __init__(self) -> None:
        super().__init__(lambda: Store(os.path.join(_scratch().name, "store")))

    def settle(self, value: Any) -> Any:
        return super().settle(replace_refs(value, _at_hand))


def made_up(kind: str, name: str) -> dict[str, Any]:
    """The JSON of a `file` or a `folder` that no script has given."""
    return (Folder if kind == "folder" else File)(os.path.join(os.devnull, name)).to_json()


def for_item(outputs: dict[str, Any], label: object) -> dict[str, Any]:
    """Made-up outputs in which files have names of their own, since a later loop may be keyed by them."""
    return {
        name: replace_refs(value, lambda ref: made_up(ref.kind, f"{ref.name}-{label}".replace("/", "-")))
        for name, value in outputs.items()
    }


def _at_hand(ref: FileRef) -> dict[str, Any]:
    if not is_only_named(ref) or os.path.exists(ref.place or ""):
        return ref.to_json()
    empty = os.path.join(_scratch().name, ref.kind)
    if ref.folder:
        os.makedirs(empty, exist_ok=True)
    else:
        open(empty, "a").close()
    return (Folder if ref.folder else File)(empty, ref.name).to_json()


@cache
def _scratch() -> Any:
    return scratch_folder()
