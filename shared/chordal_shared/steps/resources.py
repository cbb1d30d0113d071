"""A resource as a step sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, kw_only=True)
class ResolvedResource:
    """A `<resource>` with its credential resolved. The credential stays out of its `repr`."""

    id: str = "resource"
    type: str = "service"
    name: str | None = None
    provider: str | None = None
    uri: str | None = None
    properties: Mapping[str, str] = field(default_factory=dict)
    credential: str | None = field(default=None, repr=False)
