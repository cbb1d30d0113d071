"""Writes the builder's pieces as XML elements."""

import base64
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from os import PathLike, fspath
from typing import Any

from chordal.authoring import operators
from chordal.authoring.markup import XmlElement, escaped, is_plain
from chordal.authoring.operators import Condition, Expr, Output, as_condition, decimal, has_marks, plain
from chordal.authoring.options import require, several
from chordal.authoring.parts import (
    NOTHING,
    Approvers,
    Defaults,
    Escalation,
    ItemOptions,
    NodeOptions,
    Port,
    Retry,
)
from chordal.language.document.elements import CHORDAL_NAMESPACE
from chordal.language.findings import quote
from chordal_shared import values
from chordal_shared.durations import Duration, usable_seconds
from chordal_shared.errors import Refused

Ports = Mapping[str, Port]

_IN_THE_EXTENSION = {*Defaults.__annotations__, *ItemOptions.__annotations__} - {"security"}
_TYPES = (
    (bool, "boolean"),
    (int, "integer"),
    (float, "number"),
    (str, "string"),
    (bytes, "binary"),
    (datetime, "dateTime"),
    (date, "date"),
)


def element(tag: str, attributes: Mapping[str, Any] | None = None, text: str | None = None) -> XmlElement:
    """A new element, without the attributes that are None."""
    written = ""
    for name, value in attributes.items() if attributes else ():
        if type(value) is str and is_plain(value):
            written += f' {name}="{value}"'
        elif value is not None:
            written += f' {name}="{escaped(literal(value), f"<{tag}> {name}")}"'
    return XmlElement(tag, written, escaped(plain(text), f"<{tag}> text") if text else "")


def add(
    parent: XmlElement, tag: str, attributes: Mapping[str, Any] | None = None, text: str | None = None
) -> XmlElement:
    parent.children.append(made := element(tag, attributes, text))
    return made


def literal(value: Any) -> str:
    """The text of a value that is fixed when the workflow is built."""
    text = _spelt(value)
    if has_marks(text):
        raise Refused(
            f"{quote(plain(text))} reads a value of the run, where only fixed text can stand; "
            "give that value to the node as an input of its own"
        )
    return text


def _spelt(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Expr):
        return str(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, date):
        return value.isoformat()
    try:
        return values.encode(value).decode()
    except values.BadValue as error:
        raise Refused(f"a workflow cannot hold this {error}") from None


def condition(value: Condition | None, needed_by: str) -> str | None:
    return None if value is None else as_condition(value, needed_by).written


def duration(value: Duration | None, place: str) -> str | None:
    if value is None:
        return None
    if isinstance(value, bool) or (seconds := usable_seconds(value)) is None:
        shown = values.describe(value)
        raise Refused(f"{place} must be seconds or a timedelta, and not negative; got {shown}")
    return f"PT{decimal(seconds)}S"


def address(uri: str | PathLike[str] | Expr | None) -> str | None:
    if isinstance(uri, PathLike):
        uri = fspath(uri)
    if isinstance(uri, str) and has_marks(uri):
        uri = operators.as_mixed_text(uri)
    return uri.written if isinstance(uri, Expr) else uri


def node(
    attributes: dict[str, Any], inputs: Ports, outputs: Ports, options: NodeOptions, own: XmlElement | None
) -> XmlElement:
    """A `<node>`. `own` is the element that belongs to its type, such as `<loop>`."""
    name, join = options.get("name"), options.get("join")
    given = {"name": plain(name) if isinstance(name, str) else name, "idempotent": options.get("idempotent")}
    policy = {"joinPolicy": "quorum", "quorum": join} if isinstance(join, int) else {"joinPolicy": join}
    written = element("node", attributes | given | policy)
    if description := options.get("description"):
        add(written, "description", text=description)
    _add_ports(written, "input", inputs)
    _add_ports(written, "output", outputs)
    _add_policies(written, options)
    written.children += [] if own is None else [own]
    add_security(written, options)
    add_extension(written, options)
    if (retry := options.get("safe_retry")) is not None:
        _add_retry(_extension_of(written), "c:retry", retry)
    return written


def add_properties(parent: XmlElement, properties: Mapping[str, Any]) -> None:
    require(properties, Mapping, "a dict", "properties")
    for name, value in properties.items():
        if value is None:
            raise Refused(
                f"the property {name!r} is None, which a step would get as the text 'null'; leave it out"
            )
        add(parent, "property", {"name": name, "value": literal(value)})


def _add_ports(node: XmlElement, direction: str, ports: Ports) -> None:
    holder = add(node, direction + "s") if ports else node
    for name, port in ports.items():
        place = f"{direction} {name!r}"
        require(port.required, bool, "True or False", f"{place}: required")
        require(port.type or "", str, "a type's name, such as 'integer', or a Port", f"{place}: the type")
        port_type = port.type or _type_of(port)
        attributes = {"name": name, "type": port_type, "required": None if port.required else False}
        if port.default is not NOTHING:
            attributes["default"] = _port_literal(port.default, port_type, f"the default of {place}")
        if not isinstance(port.value, Expr) and port.value is not NOTHING:
            attributes["value"] = _port_literal(port.value, port_type, place).replace("${", "$${")
        elif port.value is not NOTHING and not isinstance(port.value, Output):
            attributes["value"] = port.value.written
        written = add(holder, direction, attributes)
        if port.description:
            add(written, "description", text=port.description)


def _port_literal(value: Any, port_type: str | None, place: str) -> str:
    """A literal's text. The port reads it by its type, so only a string may come out as something else."""
    text = literal(value)
    if isinstance(value, str | bytes | date) or (port_type == "string" and value is not None):
        return text
    with suppress(values.BadValue):  # Validation reports that.
        if isinstance(values.parse_text(text, port_type), str):
            advice = "use required=False" if value is None else "give the port a core type"
            raise Refused(f"{place}: a port of type {port_type!r} would read {value!r} as text; {advice}")
    return text


def _type_of(port: Port) -> str | None:
    if isinstance(port.value, Output) and port.value.type:
        return port.value.type
    value = port.default if port.value is NOTHING or isinstance(port.value, Expr) else port.value
    if value is NOTHING or (isinstance(value, str) and value is not port.value):
        return None
    found = next((name for kind, name in _TYPES if isinstance(value, kind)), "json")
    # A default says nothing of what else may arrive.
    return "json" if value is not port.value and found in ("boolean", "integer", "number") else found


def _add_policies(node: XmlElement, options: NodeOptions) -> None:
    """Everything between a node's ports and the element that belongs to its type."""
    if config := options.get("config"):
        add_properties(add(node, "config"), config)
    for role, resource in options.get("resources", {}).items():
        add(node, "resourceRef", {"ref": resource, "role": role})
    for artifact, direction in options.get("artifacts", {}).items():
        add(node, "artifactRef", {"ref": artifact, "direction": direction})
    if (when := options.get("when")) is not None:
        add(node, "guard", {"when": condition(when, "when")})
    if (retry := options.get("retry")) is not None:
        _add_retry(node, "retry", retry)
    if options.get("timeout") is not None or options.get("on_timeout"):
        seconds = duration(options.get("timeout"), "timeout")
        add(node, "timeout", {"duration": seconds, "onTimeout": options.get("on_timeout")})


def _add_retry(parent: XmlElement, tag: str, given: Retry | int) -> None:
    retry = Retry(given) if isinstance(given, int) else given
    require(retry.multiplier or 0, int | float, "a number", "multiplier")
    attributes: dict[str, Any] = {
        "maxAttempts": retry.max_attempts,
        "backoff": retry.backoff,
        "initialDelay": duration(retry.initial_delay, "initial_delay"),
        "maxDelay": duration(retry.max_delay, "max_delay"),
        "multiplier": None if retry.multiplier is None else decimal(retry.multiplier),
        "jitter": retry.jitter,
    }
    if retry.on is not None:
        attributes["retryOn"] = " ".join(several(retry.on, str, "an error class's name", "on"))
    if retry.except_on:
        if tag == "retry":
            raise Refused("HarnessXML's retry has no except_on; give the policy as safe_retry")
        attributes["exceptOn"] = " ".join(several(retry.except_on, str, "an error class's name", "except_on"))
    add(parent, tag, attributes)


def add_approval(
    node: XmlElement, attributes: Mapping[str, Any], approvers: Approvers | None, escalations: Any
) -> None:
    approval = add(_extension_of(node), "c:approval", attributes)
    if approvers is not None and not _add_approvers(approval, approvers, "approvers"):
        raise Refused("approvers is empty; name somebody, or leave it out to let anybody answer")
    for escalation in several(escalations, Escalation, "an Escalation", "escalations"):
        written = add(
            approval, "c:escalation", {"after": duration(escalation.after, "an escalation's delay")}
        )
        _add_approvers(written, escalation.to, "an escalation's approvers")


def _add_approvers(parent: XmlElement, approvers: Approvers, place: str) -> int:
    names = several(approvers, str | Expr, "a name or an expression", place)
    for name in names:
        given = operators.as_mixed_text(name) if isinstance(name, str) and has_marks(name) else name
        add(parent, "c:approver", {"name": given.written if isinstance(given, Expr) else given})
    return len(names)


def _extension_of(parent: XmlElement) -> XmlElement:
    """Our extension of a node or a document, which is added if it has none. It is always the last child."""
    if parent.children and parent.children[-1].tag == "extension":
        return parent.children[-1]
    return add(parent, "extension", {"xmlns:c": CHORDAL_NAMESPACE, "namespace": CHORDAL_NAMESPACE})


def add_security(parent: XmlElement, options: Defaults) -> None:
    if security := options.get("security"):
        names = ("principal", "classification", "isolation")
        written = add(parent, "security", {name: getattr(security, name) for name in names})
        for pair in security.permissions:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise Refused(f"a permission is a pair of action and resource, not {values.describe(pair)}")
            action, resource = pair
            add(written, "permission", {"action": action, "resource": resource})


def add_extension(parent: XmlElement, options: Defaults) -> None:
    if _IN_THE_EXTENSION.isdisjoint(options):
        return
    of_items = {name: value for name, value in options.items() if name in ItemOptions.__annotations__}
    extension = _extension_of(parent)
    if of_items:
        _add_items(extension, of_items)
    for name, attribute in (("queue", "name"), ("priority", "level"), ("cache", "enabled")):
        if (value := options.get(name)) is not None:
            add(extension, f"c:{name}", {attribute: value})
    if request := {name: amount for name, amount in options.items() if name in ("cpus", "memory")}:
        add(extension, "c:request", request)
    for limit in options.get("limits", ()):
        bounds = {"concurrency": limit.concurrency, "rate": limit.rate, "per": duration(limit.per, "per")}
        weighting = {"weight": _of_limit(limit.weight, "weight"), "unit": limit.unit}
        add(
            extension,
            "c:limit",
            {"name": limit.name, "key": _of_limit(limit.key, "key"), **bounds, **weighting},
        )
    if (effects := options.get("effects")) is not None:
        _add_effects(add(extension, "c:effects"), effects)
    if environment := options.get("environment"):
        written = add(extension, "c:environment", {"image": environment.image})
        for kind, names in (("c:variable", environment.variables), ("c:package", environment.packages)):
            for name in several(names, str, "a name", "environment"):
                add(written, kind, {"name": name})


def _add_items(extension: XmlElement, options: Mapping[str, Any]) -> None:
    attributes = {}
    for name, attribute in (("key", "key"), ("ordered_by", "orderedBy")):
        if (given := options.get(name)) is not None:
            require(given, str | Expr, "the name of a field of the item, or an Expr", name)
            if isinstance(given, str) and has_marks(given):
                given = operators.as_mixed_text(given)
            attributes[attribute] = given if isinstance(given, str) else given.written
    if (most := options.get("max_failures")) is not None:
        require(most, int | str, 'a count, or a percentage such as "1%"', "max_failures")
    add(extension, "c:items", {**attributes, "maxFailures": most})


def _of_limit(given: Any, name: str) -> str | None:
    is_number = isinstance(given, int | float) and not isinstance(given, bool)
    return condition(decimal(given) if is_number else given, f"a limit's {name}")


def _add_effects(parent: XmlElement, effects: Sequence[str]) -> None:
    for effect in several(effects, str, "text", "effects"):
        if effect.startswith("service:"):
            add(parent, "c:service", {"name": effect.removeprefix("service:")})
        elif effect in ("network", "files"):
            add(parent, f"c:{effect}")
        else:
            raise Refused(f"the effect {quote(effect)} must be 'network', 'files' or 'service:NAME'")
