"""Lays a node's Chordal settings over the document's."""

from collections.abc import Mapping
from typing import Any

from chordal.language.document import model
from chordal.language.validation.extensions import limits_of, may_be_cached
from chordal.language.validation.index import our_extension
from chordal_shared.model import plan


def _nearest(name: str, outer: model.Element | None, inner: model.Element | None) -> Any:
    for element in (inner, outer):
        if element and (value := getattr(element, name)) not in (None, ()):
            return value
    return None


def node_settings(
    node: model.Node, defaults: model.Extension | None, keys: Mapping[tuple[str, str], plan.Expression | None]
) -> dict[str, Any]:
    """The fields of a plan's node that come from the extension."""
    own = our_extension(node.extensions)
    settings: dict[str, Any] = {}
    if queue := _nearest("queue", defaults, own):
        settings["queue"] = queue.name
    if priority := _nearest("priority", defaults, own):
        settings["priority"] = priority.level
    if cache := _nearest("cache", defaults, own):
        settings["cache"] = cache.enabled and may_be_cached(node)
    if effects := _nearest("effects", defaults, own):
        kinds = [kind for kind in ("files", "network") if getattr(effects, kind)]
        settings["effects"] = (*kinds, *sorted({f"service:{service.name}" for service in effects.services}))
    if environment := _nearest("environment", defaults, own):
        settings["environment"] = plan.Environment(
            variables=tuple(sorted({variable.name for variable in environment.variables})),
            packages=tuple(sorted({package.name for package in environment.packages})),
            image=environment.image,
        )
    settings["limits"] = tuple(
        plan.Limit(
            limit.name, keys.get((node.id, limit.name)), limit.concurrency, limit.rate, limit.per or 1.0
        )
        for limit in limits_of(node, defaults)
    )
    return settings
