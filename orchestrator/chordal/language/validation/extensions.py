"""Refuses extensions that cannot be honoured, and checks Chordal's own."""

import re
from collections.abc import Sequence

from chordal.language.document.elements import (
    CHORDAL_NAMESPACE,
    CONTROL_TYPES,
    ApprovalElement,
    ExtensionElement,
    ItemsElement,
    LimitElement,
    NodeElement,
    SafeRetryElement,
    TagIndex,
)
from chordal.language.findings import Findings, quote
from chordal.language.validation.index import Index, our_extension
from chordal_shared.model.plan import APPROVED, DECIDED_BY

_OF_ONE_NODE = {"items": "a forEach loop", "retry": "a node", "approval": "a human node"}


def check_extensions(index: Index, report: Findings) -> None:
    document = index.document
    bounds: dict[str, LimitElement] = {}
    _check_holder(document.extensions, "the document", bounds, report)
    for name, place in _OF_ONE_NODE.items():
        if part := getattr(index.defaults, name, None):
            report.error("CH-2010", part.at, f"<{name}> belongs on {place}, and not on the document")
    for node in document.nodes:
        if node.extensions:
            _check_holder(node.extensions, f"node '{node.id}'", bounds, report)
            if extension := our_extension(node.extensions):
                _check_node(node, extension, report)
    for others in (document.resources, document.artifacts, document.edges):
        for element in others:
            if element.extensions:
                _check_required(element.extensions, report)
                if extension := our_extension(element.extensions):
                    message = f"the {CHORDAL_NAMESPACE} extension belongs on a node or on the document"
                    report.error("CH-2010", extension.at, message)


def _check_required(extensions: Sequence[ExtensionElement], report: Findings) -> None:
    for extension in extensions:
        name = extension.namespace
        if name == CHORDAL_NAMESPACE:
            continue
        message = f"Chordal does not understand the extension {quote(name)}"
        if extension.required:
            report.error("HX-1004", extension.at, f"{message}, which is required", name, [CHORDAL_NAMESPACE])
        elif name.lower().startswith("urn:chordal"):
            report.error("CH-2010", extension.at, message, name, [CHORDAL_NAMESPACE])


def _check_holder(
    extensions: Sequence[ExtensionElement], owner: str, bounds: dict[str, LimitElement], report: Findings
) -> None:
    _check_required(extensions, report)
    ours = [extension for extension in extensions if extension.namespace == CHORDAL_NAMESPACE]
    for extra in ours[1:]:
        report.error("CH-2010", extra.at, f"{owner} already has a {CHORDAL_NAMESPACE} extension")
    if ours and (request := ours[0].request) and not (request.cpus or request.memory):
        report.error("CH-2010", request.at, f"{owner}: <request> needs cpus, memory or both")
    names = set()
    for limit in ours[0].limits if ours else ():
        if problem := _problem_with(limit, bounds.setdefault(limit.name, limit), limit.name in names):
            report.error("CH-2010", limit.at, f"{owner}: limit '{limit.name}' {problem}", limit.name)
        names.add(limit.name)


def _problem_with(limit: LimitElement, first: LimitElement, repeated: bool) -> str | None:
    if repeated:
        return "is given twice"
    if limit.concurrency is None and limit.rate is None:
        return "needs a concurrency, a rate or both"
    if limit.per is not None and (limit.rate is None or limit.per == 0):
        return "has 'per', which needs a rate and must be longer than zero"
    if limit.weight and limit.rate is None:
        return "has a weight, which needs a rate"
    if limit.unit and not limit.weight:
        return "has a unit, which needs a weight"
    text = limit.weight.text.strip() if limit.weight else "0"
    if "${" not in text and not (re.fullmatch("[0-9]{1,18}", text) and int(text) <= (limit.rate or 0)):
        return f"has the weight {quote(text)}, which must be an expression, or a count within its rate"
    if (limit.concurrency, limit.rate, limit.per or 1) != (first.concurrency, first.rate, first.per or 1):
        return "has other numbers elsewhere in the document"
    return None


def _check_node(node: NodeElement, extension: ExtensionElement, report: Findings) -> None:
    if isinstance(extension.items, ItemsElement):
        _check_items(node, extension.items, report)
    if extension.retry:
        _check_safe_retry(node, extension.retry, report)
    if extension.approval:
        _check_approval(node, extension.approval, report)
    own = {name: part for name in _OF_ONE_NODE if (part := getattr(extension, name))}
    is_for_a_step = extension != ExtensionElement(
        extension.at, extension.namespace, extension.required, **own
    )
    if node.step is None and node.type not in ("task", "transform", "") and (is_for_a_step or not own):
        held = " and ".join(f"<{name}>" for name in own)
        problem = (
            f"its extension can hold only {held}"
            if own
            else f"it cannot have a {CHORDAL_NAMESPACE} extension"
        )
        report.error("CH-2010", extension.at, f"the {node.type} '{node.id}' calls no step, so {problem}")
    elif extension.cache and extension.cache.enabled and not may_be_cached(node):
        reason = "asks a person" if node.idempotent else "is not idempotent"
        report.error("CH-2011", extension.cache.at, f"node '{node.id}' {reason}, so it cannot be cached")


def _check_safe_retry(node: NodeElement, retry: SafeRetryElement, report: Findings) -> None:
    if node.retry:
        report.error("CH-2135", retry.at, f"node '{node.id}' has two retry policies; keep the safe one")
    elif not node.idempotent and (node.type == "human" or node.type in CONTROL_TYPES):
        message = (
            f"the {node.type} '{node.id}' is not idempotent, and nothing could prove that it did nothing"
        )
        report.error("CH-2135", retry.at, f"{message}, so it cannot be retried")
    elif both := sorted({*(retry.retry_on or ())} & {*(retry.except_on or ())}):
        message = f"node '{node.id}': {quote(both[0])} is in both retryOn and exceptOn"
        report.error("CH-2135", retry.at, message, both[0])


def _check_approval(node: NodeElement, approval: ApprovalElement, report: Findings) -> None:
    def refuse(at: TagIndex, problem: str) -> None:
        report.error("CH-2136", at, f"the approval '{node.id}' {problem}")

    outputs, timeout = {port.name: port for port in node.outputs}, node.timeout
    if node.type != "human":
        return refuse(approval.at, f"is a {node.type}, and only a human node can be an approval")
    answer, decider = outputs.get(APPROVED), outputs.get(DECIDED_BY)
    if not (answer and answer.type == "boolean" and answer.required and answer.default is None):
        refuse(approval.at, f'needs <output name="{APPROVED}" type="boolean"/>, required and with no default')
    if decider and decider.type not in (None, "string"):
        refuse(decider.at, f"gives a name as '{DECIDED_BY}', so that output must be a string")
    if timeout and timeout.on_timeout == "skip" and approval.on_refusal == "fail":
        refuse(timeout.at, "would be skipped at its deadline, and what follows would run unapproved")
    for approver in approval.all_approvers:
        if approver.name and not approver.name.text.strip():
            refuse(approver.at, "has an approver with no name")
    for escalation in approval.escalations:
        if timeout and escalation.after >= timeout.duration:
            refuse(escalation.at, "escalates only after its deadline has passed")
        if escalation.approvers and not approval.approvers:
            refuse(escalation.at, "names no approvers, so anybody may answer before it escalates")


def _check_items(node: NodeElement, items: ItemsElement, report: Findings) -> None:
    if node.loop is None or node.loop.kind not in ("forEach", ""):
        report.error("CH-2010", items.at, f"node '{node.id}' is no forEach loop, so it has no <items>")
    elif items.max_failures is not None and node.loop.on_item_failure != "continue":
        message = f"loop '{node.id}' stops at its first failure; maxFailures needs onItemFailure=\"continue\""
        report.error("CH-2151", items.at, message, items.max_failures)


def items_in(extensions: Sequence[ExtensionElement]) -> ItemsElement | None:
    ours = our_extension(extensions)
    return ours.items if ours and isinstance(ours.items, ItemsElement) else None


def may_be_cached(node: NodeElement) -> bool:
    return node.idempotent and node.type != "human"


def limits_of(node: NodeElement, defaults: ExtensionElement | None) -> Sequence[LimitElement]:
    """The document's limits, with the node's own added or laid over them by name."""
    own = our_extension(node.extensions) if node.extensions else None
    if node.step is None or not (defaults or own):
        return ()
    return [*{limit.name: limit for each in (defaults, own) if each for limit in each.limits}.values()]
