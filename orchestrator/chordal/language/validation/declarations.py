"""Checks each node, resource and artifact by itself, with no regard to the edges."""

from chordal.language.credentials import SHORTEST, is_credential, may_be_credential
from chordal.language.document.elements import CONTROL_TYPES, Element, LoopElement, NodeElement, Properties
from chordal.language.findings import Findings, quote
from chordal.language.validation.index import Index
from chordal_shared.model.plan import FAILED_INDEXES, RESULTS
from chordal_shared.policy import rank
from chordal_shared.steps.retries import forbidden_retry

_OWN_ELEMENTS = (
    ("decision", "cases", "HX-2201"),
    ("loop", "loop", "HX-2202"),
    ("subworkflow", "subworkflow", "HX-2203"),
    ("wait", "wait", "HX-2204"),
)
_INSTANT_TYPES = ("decision", "parallel", "barrier")


def check_declarations(index: Index, report: Findings) -> None:
    for resource in index.document.resources:
        owner = f"resource '{resource.id}'"
        _check_properties(resource.properties, owner, report)
        _check_secret(resource, owner, "uri", resource.uri or "", report)
        if resource.credential and is_credential(resource.credential.ref):
            _check_secret(resource.credential, owner, "ref", resource.credential.ref, report)
    for artifact in index.document.artifacts:
        _check_properties(artifact.properties, f"artifact '{artifact.id}'", report)
        _check_secret(artifact, f"artifact '{artifact.id}'", "uri", artifact.uri or "", report)
    spellings: dict[str, str] = {}
    for node in index.document.nodes:
        if (other := spellings.setdefault(node.id.lower(), node.id)) != node.id:
            report.warn("CH-2101", node.at, f"nodes '{other}' and '{node.id}' differ only by case", node.id)
        _check_node(node, index, report)


def _check_node(node: NodeElement, index: Index, report: Findings) -> None:
    if node.type in CONTROL_TYPES or node.cases or node.loop or node.subworkflow or node.wait:
        _check_control(node, index, report)
    if node.outputs and _gives_nothing(node) and not any(port.default for port in node.outputs):
        message = f"the {node.type} '{node.id}' gives no values, so its outputs are always null"
        report.warn("CH-2102", node.outputs[0].at, message)
    if node.retry or node.timeout or node.extensions:
        _check_policies(node, report)
    if node.resource_refs or node.type == "inference":
        _check_resources(node, index, report)
    if node.artifact_refs:
        _check_artifacts(node, index, report)
    if node.config:
        _check_properties(node.config, f"node '{node.id}'", report)
    for port in (*node.inputs, *node.outputs):
        for attribute in (port.value, port.default):
            if attribute:
                _check_secret(port, f"node '{node.id}'", port.name, attribute.text, report)


def _gives_nothing(node: NodeElement) -> bool:
    if node.wait:
        return node.wait.event is None
    return node.type in _INSTANT_TYPES or (node.type == "sink" and not node.impl)


def _check_control(node: NodeElement, index: Index, report: Findings) -> None:
    for node_type, name, code in _OWN_ELEMENTS:
        element = getattr(node, name)
        if element is None and node.type == node_type:
            report.error(code, node.at, f"node '{node.id}' is a {node_type}, so it needs <{name}>")
        elif element is not None and node.type not in (node_type, ""):
            message = f"node '{node.id}' has type '{node.type}', but <{name}> belongs on a {node_type}"
            report.error(code, element.at, message, node.type)
    if node.impl and node.type in CONTROL_TYPES:
        message = f"node '{node.id}' is a {node.type}, so impl {quote(node.impl)} is never called"
        report.warn("CH-2102", node.at, message, node.impl)
    if wait := node.wait:
        given = [name for name in ("duration", "until", "event") if getattr(wait, name) is not None]
        if len(given) != 1:
            message = f"node '{node.id}': <wait> needs exactly one of duration, until and event, but has "
            report.error("HX-2205", wait.at, message + (" and ".join(given) or "none"))
        elif wait.event == "":
            report.error("HX-2205", wait.at, f"node '{node.id}': the event has no name", "")
    if node.cases and not node.cases.otherwise:
        message = f"decision '{node.id}' has no <otherwise>, so it fails if no case holds"
        report.warn("HX-4103", node.cases.at, message)
    if node.loop:
        _check_loop(node, node.loop, index, report)


def _check_loop(node: NodeElement, loop: LoopElement, index: Index, report: Findings) -> None:
    given = {"over": loop.over, "while": loop.condition, "count": loop.count}
    needed = {"forEach": "over", "while": "while", "until": "while", "times": "count"}.get(loop.kind)
    subject = f"loop '{node.id}' is of kind {loop.kind}"
    for name, value in given.items():
        if name == needed and value is None:
            report.error("HX-2207", loop.at, f"{subject}, so it needs '{name}'")
        elif needed not in (name, None) and value is not None:
            report.warn("CH-2102", loop.at, f"{subject}, which ignores '{name}'")
    if loop.kind == "times" and (loop.count or 0) > loop.max_iterations > 0:
        message = f"loop '{node.id}': count {loop.count} is more than maxIterations {loop.max_iterations}"
        report.error("HX-2208", loop.at, message, str(loop.count))
    if needed == "while" and loop.max_concurrency > 1:
        message = f"{subject}, which runs in sequence whatever maxConcurrency says"
        report.warn("CH-2102", loop.at, message, str(loop.max_concurrency))
    if loop.var == loop.index_var:
        report.error("CH-2004", loop.at, f"loop '{node.id}' calls both its variables '{loop.var}'", loop.var)
    if not loop.body or not (body := index.nodes.get(loop.body.ref)):
        return
    if body.type == "decision":
        message = f"loop '{node.id}' cannot repeat the decision '{body.id}'; put it in a subworkflow"
        report.error("CH-2005", loop.body.at, message, body.id)
    if not node.idempotent and body.idempotent and body.step:
        message = (
            f"loop '{node.id}' is not idempotent, but that does not keep its body '{body.id}' from running "
            'twice; put idempotent="false" on the body'
        )
        report.warn("CH-2102", node.at, message)
    for port in node.outputs:
        if port.name not in (FAILED_INDEXES, RESULTS) and (body.id, port.name) not in index.outputs:
            message = (
                f"loop '{node.id}': output '{port.name}' never has a value, as '{body.id}' has none so named"
            )
            report.warn("CH-2103", port.at, message, port.name, [other.name for other in body.outputs])


def _check_policies(node: NodeElement, report: Findings) -> None:
    if node.retry and (failure := forbidden_retry(node)):
        report.error(failure.code, node.retry.at, failure.message)
    retry = node.retry_policy
    may_retry = retry and (node.idempotent or not node.retry)
    if node.timeout and node.timeout.on_timeout == "retry" and not may_retry:
        reason = "has no <retry>" if node.idempotent else "is not idempotent"
        message = f"node '{node.id}' {reason}, so onTimeout=\"retry\" makes no second attempt"
        report.warn("CH-2104", node.timeout.at, message, "retry")
    for attribute, field in (("retryOn", "retry_on"), ("exceptOn", "except_on")):
        for name in getattr(retry, field, None) or ():
            if retry and not set(name).isdisjoint(",;|"):
                problem = f"{attribute} takes {quote(name)} for one class; separate classes with spaces"
                report.warn("CH-2102", retry.at, f"node '{node.id}': {problem}", name)
    if node.type in _INSTANT_TYPES:
        for name, policy in (("retry", retry), ("timeout", node.timeout)):
            if policy:
                report.warn("CH-2102", policy.at, f"<{name}> has no effect on the {node.type} '{node.id}'")


def _check_resources(node: NodeElement, index: Index, report: Findings) -> None:
    roles: set[str] = set()
    types: set[str] = set()
    for use in node.resource_refs:
        if resource := index.resources.get(use.ref):
            types.add(resource.type)
        elif use.ref:
            message = f"node '{node.id}': there is no resource '{use.ref}'"
            report.error("HX-2002", use.at, message, use.ref, index.resources)
        if (role := use.role or use.ref) in roles:
            report.warn("CH-2105", use.at, f"node '{node.id}' gives the role {quote(role)} twice", role)
        roles.add(role)
    if node.type == "inference" and types.isdisjoint(("model", "")):
        report.error("HX-2501", node.at, f"inference node '{node.id}' needs a <resourceRef> to a model")


def _check_artifacts(node: NodeElement, index: Index, report: Findings) -> None:
    labels = [security.classification for security in (node.security, index.document.security) if security]
    clearance = next(filter(None, labels), None)
    for use in node.artifact_refs:
        if artifact := index.artifacts.get(use.ref):
            if use.direction != "out" and rank(artifact.classification) > rank(clearance):
                message = (
                    f"node '{node.id}' is {clearance or 'unclassified'}, "
                    f"but reads the {artifact.classification} artifact '{use.ref}'"
                )
                report.warn("CH-2106", use.at, message, use.ref)
        elif use.ref:
            message = f"node '{node.id}': there is no artifact '{use.ref}'"
            report.error("HX-2003", use.at, message, use.ref, index.artifacts)


def _check_properties(properties: Properties, owner: str, report: Findings) -> None:
    seen = set()
    for item in properties:
        if item.name in seen:
            message = f"{owner} sets '{item.name}' twice; the last one counts"
            report.warn("CH-2105", item.at, message, item.name)
        seen.add(item.name)
        _check_secret(item, owner, item.name, item.value, report)


def _check_secret(element: Element, owner: str, name: str, text: str, report: Findings) -> None:
    if len(text) < SHORTEST:
        return
    advice = "keep it in a secret store and name it with <credential ref>"
    if is_credential(text):
        report.error("HX-3501", element.at, f"{owner}: '{name}' holds a credential; {advice}", "***")
    elif may_be_credential(name, text):
        report.warn("HX-3501", element.at, f"{owner}: '{name}' may hold a credential; if so, {advice}", "***")


def as_mapping(properties: Properties) -> dict[str, str]:
    return {item.name: item.value for item in properties}
