"""Gives each node the nearest `<security>`: its own, its loops', its document's, or its caller's."""

from collections.abc import Iterable, Sequence

from chordal.language.document.elements import SecurityElement
from chordal.language.validation.analysis import Analysis
from chordal_shared.model.plan import Security
from chordal_shared.policy import rank


def securities(analysis: Analysis, caller: Security | None) -> dict[str, Security]:
    """Each node's security. `caller` is that of the node which runs this document as a subworkflow."""
    nodes, owners = analysis.index.nodes, analysis.flow.owners
    declared = {name: _read(node.security) for name, node in nodes.items() if node.security}
    if declared:
        for name in filter(owners.__contains__, analysis.flow.graph.order):
            if around := [declared[loop] for loop in owners[name] if loop in declared]:
                declared[name] = _over(declared.get(name), _all_of(around))
    document = analysis.index.document.security
    outer = _over(_read(document), caller) if document else caller
    if outer is None:
        return declared
    return {name: _over(declared.get(name), outer) for name in nodes}


def _read(element: SecurityElement) -> Security:
    permissions = tuple((permission.action, permission.resource) for permission in element.permissions)
    return Security(element.principal, element.classification, element.isolation, permissions)


def _over(inner: Security | None, outer: Security | None) -> Security:
    if inner is None or outer is None:
        return inner or outer or Security()
    return Security(
        outer.principal if inner.principal is None else inner.principal,
        inner.classification or outer.classification,
        outer.isolation if inner.isolation is None else inner.isolation,
        inner.permissions or outer.permissions,
    )


def _all_of(loops: Sequence[Security]) -> Security:
    """A body that serves several loops answers to all of them."""
    return Security(
        _together(loop.principal for loop in loops),
        max(filter(None, (loop.classification for loop in loops)), key=rank, default=None),
        _together(loop.isolation for loop in loops),
        tuple(dict.fromkeys(permission for loop in loops for permission in loop.permissions)),
    )


def _together(names: Iterable[str | None]) -> str | None:
    """Names that differ make one that no policy lists, so the node fails rather than pick the weaker."""
    distinct = sorted({name for name in names if name is not None})
    return " and ".join(distinct) if distinct else None
