"""The files that a command is given and makes, and what its placeholders stand for."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from chordal_shared.errors import Failure
from chordal_shared.files.value import File, FileValue, Folder
from chordal_shared.model.plan import Node
from chordal_shared.values import RETURN
from chordal_workers.adapters.errors import bad_input
from chordal_workers.attempt.failures import Unusable

NOT_MADE = "CH-4400"
OUT = "out"
"""What a command calls the port `return`."""
_KINDS = ("file", "folder", "array<file>")
_MOST_NAME_BYTES = 255


class Output(NamedTuple):
    """A file or a folder that the command is to make. It is the port's value, or else one `field` of that."""

    placeholder: str
    port: str
    kind: str
    field: str = ""

    def default_name(self, first_input: FileValue | None, *, is_alone: bool) -> str:
        label = self.field or self.placeholder
        if first_input is None:
            return label
        if not is_alone:
            return f"{first_input.stem}.{label}"
        return first_input.name if self.kind == first_input.kind else first_input.stem

    def collect(self, path: Path, *, is_confined: bool) -> Any:
        """Its value as JSON. A link made in a container would be followed on the host, so it is refused."""
        if not (path.is_file() if self.kind == "file" else path.is_dir()):
            what = "file" if self.kind == "file" else "folder"
            message = (
                f"the command succeeded, but did not make the {what} {{{self.placeholder}}}, {path.name!r}"
            )
            raise Unusable(Failure(NOT_MADE, message))
        for inner in (path, *path.rglob("*")) if is_confined else ():
            if not inner.resolve().is_relative_to(path):
                raise Unusable(Failure(NOT_MADE, f"{inner.name!r} is a link that leads out of {path.name!r}"))
        if self.kind == "array<file>":
            return [file.to_json() for file in Folder(path).files()]
        return (File if self.kind == "file" else Folder)(path).to_json()


def outputs_of(node: Node, named: list[str]) -> list[Output]:
    """`named` has the command's placeholders."""
    outputs = []
    for port in node.outputs:
        placeholder = OUT if port.name == RETURN else port.name
        if port.type in _KINDS:
            outputs.append(Output(placeholder, port.name, port.type or ""))
        elif port.name == RETURN and all(given.name != OUT for given in node.inputs):
            fields = dict.fromkeys(name.split(".")[1] for name in named if name.startswith(f"{OUT}."))
            outputs += [Output(f"{OUT}.{field}", RETURN, "file", field) for field in fields]
    for port in node.inputs:
        if any(output.placeholder == port.name for output in outputs):
            raise bad_input(f"{{{port.name}}} could be the input or the output; rename one of them")
    return outputs


def checked_name(name: str, placeholder: str) -> str:
    if name in ("", ".", "..") or "/" in name or "\0" in name or len(os.fsencode(name)) > _MOST_NAME_BYTES:
        raise bad_input(f"{name!r:.300} cannot be the name of the file {{{placeholder}}}")
    return name


def files_in(value: Any) -> Iterator[FileValue]:
    if isinstance(value, FileValue):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from files_in(part)


def root_of(name: str, names: Mapping[str, Any] | set[str]) -> str | None:
    """The longest of the names with which a placeholder such as `reads.stem` begins."""
    while name and name not in names:
        name = name.rpartition(".")[0]
    return name or None


def look_up(name: str, values: Mapping[str, Any], template: str) -> Any:
    """The value of a placeholder, which may go on to name a field, or a part of a file's name."""
    if (root := root_of(name, values)) is None:
        raise bad_input(f"{template!r} needs an input named {name!r}")
    value = values[root]
    for field in name[len(root) :].split(".")[1:]:
        value = _field(value, field, name)
    return value


def _field(value: Any, field: str, name: str) -> Any:
    if isinstance(value, list):
        return [_field(each, field, name) for each in value]
    if isinstance(value, dict) and field in value:
        return value[field]
    if isinstance(value, FileValue) and field in ("name", "size"):
        return getattr(value, field)
    if isinstance(value, FileValue | str) and field in ("stem", "suffix"):
        return os.path.splitext(value if isinstance(value, str) else value.name)[field == "suffix"]
    known = "; a file has name, stem, suffix and size" * isinstance(value, FileValue)
    raise bad_input(f"{{{name}}} has no value, as there is no {field!r}{known}")
