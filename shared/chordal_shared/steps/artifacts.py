"""An artifact as a step sees it: read from a checked copy, and written whole or not at all."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

from chordal_shared import identities
from chordal_shared.errors import Fault
from chordal_shared.files import places, streams
from chordal_shared.files.locations import without_file_scheme
from chordal_shared.files.scratch import drafts_in, scratch_folder
from chordal_shared.identities import DIGEST_ALGORITHMS
from chordal_shared.store.folder import sync_file, sync_folder


@dataclass(kw_only=True)
class ArtifactHandle:
    """An `<artifact>` at any fsspec URL. `records` lists the digests read and written."""

    id: str = "artifact"
    uri: str | None = None
    type: str = "binary"
    name: str | None = None
    media_type: str | None = None
    digest: str | None = None
    classification: str | None = None
    properties: Mapping[str, str] = field(default_factory=dict)
    direction: str = "inout"
    records: list[dict[str, Any]] = field(default_factory=list, repr=False)
    _folder: tempfile.TemporaryDirectory[str] | None = field(default=None, repr=False, init=False)
    _copy: Path | None = field(default=None, repr=False, init=False)

    @property
    def path(self) -> Path:
        """A private copy of the content, so that what the step reads is what was checked."""
        if self._copy is None:
            filesystem, source = self._locate()
            copy = self._scratch() / (Path(source).name or "content")
            with places.open_in(filesystem, source) as stream, copy.open("wb") as target:
                self.records.append(self._measure(stream, "read", target))
            self._copy = copy
        return self._copy

    @contextmanager
    def open(self, mode: Literal["rb", "wb"] = "rb") -> Iterator[IO[bytes]]:
        """Use in a `with`. What is written is published when the block ends without an exception."""
        if mode not in ("rb", "wb"):
            raise ValueError(f"artifact {self.id!r}: mode must be 'rb' or 'wb', not {mode!r}")
        if mode == "wb" and self.direction == "in":
            raise PermissionError(f'artifact {self.id!r} has direction="in", so it cannot be written')
        path = self.path if mode == "rb" else self._scratch() / "draft"
        with path.open(mode) as stream:
            yield stream
        if mode == "wb":
            self.publish(path)

    def read_bytes(self) -> bytes:
        return self.path.read_bytes()

    def read_text(self, encoding: str = "utf-8-sig") -> str:
        return self.path.read_text(encoding)

    def write_bytes(self, data: bytes) -> None:
        with self.open("wb") as stream:
            stream.write(data)

    def write_text(self, text: str, encoding: str = "utf-8") -> None:
        self.write_bytes(text.encode(encoding))

    def publish(self, draft: Path) -> None:
        """Make a local file the artifact's content."""
        filesystem, target = self._locate()
        with draft.open("rb") as stream:
            record = self._measure(stream, "written")
        if "file" in filesystem.protocol:
            _replace_durably(draft, Path(target))
        else:
            filesystem.put_file(str(draft), target, **streams.upload_options(filesystem, record["size"]))
        self.records.append(record)
        self._copy = None

    def record_result(self) -> None:
        """Record what is found at an output's `uri`, which the step may have written by its own means."""
        if self.direction == "in" or self.uri is None or self._was_written():
            return
        filesystem, source = self._locate()
        if filesystem.isfile(source) or self._expected("written"):
            with places.open_in(filesystem, source) as stream:
                self.records.append(self._measure(stream, "written") | {"access": "found"})
            self._refuse_lost_change()

    def current_digest(self) -> str | None:
        """The digest of the file or folder that is at `uri` now. None if nothing is."""
        filesystem, source = self._locate()
        found = [
            (path, places.digest_in(filesystem, path, info).digest.partition(":")[2])
            for path, info in sorted(filesystem.find(source, detail=True).items())
        ]
        return identities.digest(ascii(found).encode()) if found else None

    def close(self) -> None:
        if self._folder is not None:
            self._folder.cleanup()
        self._folder = self._copy = None

    def _refuse_lost_change(self) -> None:
        """A step that changed only the private copy would leave the old content as its result."""
        if self._copy is None or not self._copy.is_file():
            return
        read, found = (record["digest"].split(":") for record in self.records[-2:])
        with self._copy.open("rb") as stream:
            if read == found and streams.measure(stream, None, read[0]).digest != ":".join(read):
                raise Fault(
                    "CH-4133",
                    f"artifact {self.id!r}: the step changed only the private copy at `path`, so {self.uri} "
                    "is as it was; call artifact.publish(artifact.path) to keep the change",
                )

    def _was_written(self) -> bool:
        return any(record["access"] == "written" for record in self.records)

    def _locate(self) -> tuple[Any, str]:
        if self.uri is None:
            raise FileNotFoundError(f"artifact {self.id!r} has no uri")
        return places.locate(without_file_scheme(self.uri))

    def _scratch(self) -> Path:
        if self._folder is None:
            self._folder = scratch_folder()
        return Path(tempfile.mkdtemp(dir=self._folder.name))

    def _expected(self, access: str) -> str | None:
        """A declared digest describes what an output will be, and what anything else was at the start."""
        if self.direction == "out":
            return self.digest if access == "written" else None
        return self.digest if access == "read" and not self._was_written() else None

    def _measure(self, stream: IO[bytes], access: str, copy: IO[bytes] | None = None) -> dict[str, Any]:
        expected = self._expected(access)
        algorithm = expected.partition(":")[0].lower() if expected else "sha256"
        if algorithm not in DIGEST_ALGORITHMS:
            known = ", ".join(DIGEST_ALGORITHMS)
            raise Fault("HX-4105", f"artifact {self.id!r}: digest {expected!r} is none of {known}")
        found, size = streams.measure(stream, copy, algorithm)
        if expected and found != expected.lower():
            raise Fault("HX-4105", f"artifact {self.id!r} at {self.uri} has digest {found}, not {expected}")
        return {"id": self.id, "uri": self.uri, "access": access, "digest": found, "size": size}


def _replace_durably(draft: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with drafts_in(target.parent) as beside:
        with draft.open("rb") as source, (partial := Path(beside, "copy")).open("xb") as stream:
            if target.exists():
                shutil.copymode(target, partial)
            shutil.copyfileobj(source, stream, streams.CHUNK)
            stream.flush()
            sync_file(stream.fileno())
        partial.replace(target)
    sync_folder(target.parent)
