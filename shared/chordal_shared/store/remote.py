"""A store behind fsspec. A transfer is from or to a local file, so it is whole or fails."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import IO, Any, BinaryIO

from fsspec.core import split_protocol, url_to_fs

from chordal_shared.files import places, streams
from chordal_shared.files.scratch import scratch_folder
from chordal_shared.store.folder import PARTIAL
from chordal_shared.store.uploads import Upload, uploads_under

# An upload to one of these appears all at once. Elsewhere it needs a rename.
OBJECT_STORES = frozenset({"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss"})


class Remote:
    failures: tuple[type[Exception], ...] = (Exception,)  # Each driver raises its own kinds.

    def __init__(self, url: str) -> None:
        self._url = url
        self._uploads_are_atomic = split_protocol(url)[0] in OBJECT_STORES

    def _locate(self, path: str) -> tuple[Any, str]:
        # fsspec keeps one connection for each process, so asking every time is safe across a fork.
        filesystem, root = url_to_fs(self._url, use_listings_cache=False)
        return filesystem, f"{root.rstrip('/')}/{path}".rstrip("/")

    @contextmanager
    def open_write(self, path: str, *, replace: bool) -> Iterator[BinaryIO]:
        with scratch_folder() as scratch:
            source = os.path.join(scratch, "upload")
            with open(source, "wb") as file:
                yield file
            self._upload(source, path, replace)

    def put_file(self, path: str, source: str, check: Callable[[], None], *, move: bool) -> None:
        check()
        with (
            self._replacing_killed_uploads(path) if os.path.getsize(source) > streams.PART else nullcontext()
        ):
            self._upload(source, path, True)
        try:
            check()
        except Exception:
            self.delete(path)  # It is not what its name says.
            raise

    @contextmanager
    def _replacing_killed_uploads(self, path: str) -> Iterator[None]:
        """An upload to the path that began before the block, and has outlasted it, is of no more use."""
        filesystem, target = self._locate(path)
        earlier = []
        with suppress(OSError):  # The bucket may not allow it.
            earlier = [
                one for one in uploads_under(filesystem, target) if f"{one.bucket}/{one.key}" == target
            ]
        yield
        with suppress(OSError):
            for upload in earlier:
                upload.abort()

    def uploads(self, path: str) -> list[Upload]:
        filesystem, folder = self._locate(path)
        return uploads_under(filesystem, f"{folder}/")

    def get_file(self, path: str, target: str) -> streams.Content:
        streams.download(*self._locate(path), target)
        return streams.measure_file(target)

    def open_stream(self, path: str) -> IO[bytes]:
        return places.open_in(*self._locate(path))

    def _upload(self, source: str, path: str, replace: bool) -> None:
        filesystem, target = self._locate(path)
        options = streams.upload_options(filesystem, os.path.getsize(source))
        if self._uploads_are_atomic:
            try:
                filesystem.put_file(source, target, mode="overwrite" if replace else "create", **options)
            except OSError:
                # s3fs recognises a failed precondition only as Amazon words it.
                if replace or not self.exists(path):
                    raise
                raise FileExistsError(path) from None
            return
        if not replace and self.exists(path):
            raise FileExistsError(path)
        folder = target.rpartition("/")[0]
        partial = f"{folder}/{PARTIAL}{uuid.uuid4().hex}"
        filesystem.makedirs(folder, exist_ok=True)
        filesystem.put_file(source, partial)
        filesystem.mv(partial, target)

    def write_unsynced(self, path: str, data: bytes) -> None:
        with self.open_write(path, replace=True) as file:
            file.write(data)

    def read_start(self, path: str, size: int) -> bytes:
        filesystem, source = self._locate(path)
        return bytes(filesystem.cat_file(source, start=0, end=size))

    def open_read(self, path: str) -> BinaryIO:
        filesystem, source = self._locate(path)
        with scratch_folder() as scratch:
            target = os.path.join(scratch, "download")
            streams.download(filesystem, source, target)
            return open(target, "rb")

    def exists(self, path: str) -> bool:
        filesystem, target = self._locate(path)
        try:
            filesystem.info(target)  # fsspec's own `exists` reports an outage as "no".
        except FileNotFoundError:
            return False
        return True

    def size(self, path: str) -> int:
        filesystem, target = self._locate(path)
        return int(filesystem.info(target)["size"])

    def find(self, path: str) -> Iterator[str]:
        filesystem, folder = self._locate(path)
        root = self._locate("")[1]
        return (name[len(root) + 1 :] for name in filesystem.find(folder) if name.startswith(f"{folder}/"))

    def delete(self, path: str) -> None:
        for name in list(self.find(path)) or [path]:
            filesystem, target = self._locate(name)
            filesystem.rm_file(target)

    def modified(self, path: str) -> float:
        filesystem, target = self._locate(path)
        return float(filesystem.modified(target).timestamp())
