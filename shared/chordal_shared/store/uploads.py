"""A bucket's unfinished multipart uploads. It keeps their parts, which no listing of files shows."""

from contextlib import suppress
from typing import Any, NamedTuple


class Upload(NamedTuple):
    filesystem: Any
    bucket: str
    key: str
    id: str
    begun: float
    """Zero if the bucket does not say."""

    def last_written(self) -> float:
        times = [self.begun]
        for part in _pages(self.filesystem, "list_parts", "Parts", self._names, ("PartNumberMarker",)):
            times.append(part["LastModified"].timestamp())
        return max(times)

    def abort(self) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.call_s3("abort_multipart_upload", **self._names)

    @property
    def _names(self) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.key, "UploadId": self.id}


def uploads_under(filesystem: Any, prefix: str) -> list[Upload]:
    """Only S3 has them."""
    if "s3" not in filesystem.protocol:
        return []
    bucket, _, start = prefix.partition("/")
    asked = {"Bucket": bucket, "Prefix": start}
    found = _pages(filesystem, "list_multipart_uploads", "Uploads", asked, ("KeyMarker", "UploadIdMarker"))
    return [
        Upload(
            filesystem,
            bucket,
            one["Key"],
            one["UploadId"],
            one["Initiated"].timestamp() if "Initiated" in one else 0,
        )
        for one in found
        if one["Key"].startswith(start)
    ]


def _pages(
    filesystem: Any, method: str, entries: str, asked: dict[str, str], markers: tuple[str, ...]
) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    while True:
        page = filesystem.call_s3(method, **asked)
        found += page.get(entries, ())
        if not page.get("IsTruncated"):
            return found
        asked = asked | {name: page[f"Next{name}"] for name in markers if f"Next{name}" in page}
