"""Lays a node's Chordal settings over the document's."""

from typing import Any

from chordal.language.document.elements import NodeElement
from chordal.language.validation.analysis import Analysis
from chordal.language.validation.extensions import limits_of, may_be_cached
from chordal.language.validation.index import our_extension
from chordal_shared.model import plan


def node_settings(node: NodeElement, analysis: Analysis) -> dict[str, Any]:
    """The fields of a plan's node that come from the extension."""
    own, defaults = our_extension(node.extensions), analysis.index.defaults
    keys = analysis.expressions.limit_keys

    def nearest(name: str) -> Any:
        return getattr(own, name, None) or getattr(defaults, name, None)

    settings: dict[str, Any] = {}
    if queue := nearest("queue"):
        settings["queue"] = queue.name
    if priority := nearest("priority"):
        settings["priority"] = priority.level
    if cache := nearest("cache"):
        settings["cache"] = cache.enabled and may_be_cached(node)
    if effects := nearest("effects"):
        kinds = [kind for kind in ("files", "network") if getattr(effects, kind)]
        settings["effects"] = (*kinds, *sorted({f"service:{service.name}" for service in effects.services}))
    if environment := nearest("environment"):
        settings["environment"] = plan.Environment(
            variables=tuple(sorted({variable.name for variable in environment.variables})),
            packages=tuple(sorted({package.name for package in environment.packages})),
            image=environment.image,
        )
    settings["limits"] = tuple(
        plan.Limit(each.name, keys.get((node.id, each.name)), each.concurrency, each.rate, each.per or 1.0)
        for each in limits_of(node, defaults)
    )
    return settings
