"""Draws a plan as Mermaid or Graphviz DOT. Each subworkflow is drawn once, in a box of its own."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from chordal_shared.model.plan import FORWARD, Expression, Graph, Node, Plan

_LONGEST_LABEL = 60
# Each pair is for Mermaid, then for DOT.
_SHAPES = {
    "decision": ("{%s}", "diamond"),
    "loop": ("{{%s}}", "hexagon"),
    "parallel": ("[/%s\\]", "trapezium"),
    "barrier": ("[\\%s/]", "invtrapezium"),
    "subworkflow": ("[[%s]]", "box3d"),
    "source": ("([%s])", "oval"),
    "sink": ("([%s])", "oval"),
    "wait": ("(%s)", "octagon"),
    "human": ("[/%s/]", "parallelogram"),
}
_LINES = {
    "control": ("-->", ""),
    "case": ("-->", ""),
    "data": ("==>", ", penwidth=2"),
    "error": ("-.->", ", style=dashed, color=red"),
    "compensation": ("-.->", ", style=dashed, color=darkorange"),
}
_BOX, _DASHED = ("[%s]", "box"), ("-.->", ", style=dashed")


class _Arrow(NamedTuple):
    source: str
    target: str
    kind: str
    label: str


def mermaid(plan: Plan) -> str:
    lines = ["flowchart TD"]
    ids = _ids(plan)
    for number, graph in enumerate(plan.graphs):
        lines += [f"  subgraph g{number}[{_mermaid_text([graph.id])}]"] * bool(number)
        for node in graph.nodes.values():
            shape, _ = _SHAPES.get(node.type, _BOX)
            lines.append(f"  {ids[number][node.id]}{shape % _mermaid_text(_caption(node))}")
        lines += ["  end"] * bool(number)
    for arrow in _all_arrows(plan, ids):
        label = f"|{_mermaid_text([arrow.label])}|" if arrow.label else ""
        lines.append(f"  {arrow.source} {_LINES.get(arrow.kind, _DASHED)[0]}{label} {arrow.target}")
    return "\n".join(lines) + "\n"


def dot(plan: Plan) -> str:
    lines = [f"digraph {_dot_text([plan.graphs[0].id])} {{"]
    ids = _ids(plan)
    for number, graph in enumerate(plan.graphs):
        lines += [f"  subgraph cluster_{number} {{", f"  label={_dot_text([graph.id])};"] * bool(number)
        for node in graph.nodes.values():
            _, shape = _SHAPES.get(node.type, _BOX)
            lines.append(f"  {ids[number][node.id]} [label={_dot_text(_caption(node))}, shape={shape}];")
        lines += ["  }"] * bool(number)
    for arrow in _all_arrows(plan, ids):
        _, style = _LINES.get(arrow.kind, _DASHED)
        lines.append(f"  {arrow.source} -> {arrow.target} [label={_dot_text([arrow.label])}{style}];")
    return "\n".join([*lines, "}\n"])


def _ids(plan: Plan) -> list[dict[str, str]]:
    """Made-up ids, since a node's own could be a keyword of either language."""
    return [
        {name: f"n{number}_{index}" for index, name in enumerate(graph.nodes)}
        for number, graph in enumerate(plan.graphs)
    ]


def _caption(node: Node) -> list[str]:
    lines = [node.id, node.impl or (node.loop.kind if node.loop else node.type)]
    if node.quorum:
        lines.append("joins any" if node.quorum == 1 else f"joins {node.quorum}")
    if node.guard:
        lines.append(f"if {node.guard.source}")
    return lines if node.idempotent else [*lines, "not idempotent"]


def _all_arrows(plan: Plan, ids: list[dict[str, str]]) -> Iterator[_Arrow]:
    for graph, own in zip(plan.graphs, ids, strict=True):
        for arrow in _arrows(graph):
            yield arrow._replace(source=own[arrow.source], target=own[arrow.target])
        for node in graph.nodes.values():
            if node.subworkflow and (child := node.subworkflow.graph) is not None:
                for start in plan.graphs[child].nodes.values():
                    if start.entry:
                        yield _Arrow(own[node.id], ids[child][start.id], "call", "calls")


def _arrows(graph: Graph) -> Iterator[_Arrow]:
    for node in graph.nodes.values():
        for link in node.links:
            if link.kind in FORWARD:
                ports = " to ".join(filter(None, dict.fromkeys((link.from_port, link.to_port))))
                name = "after" if link.kind == "dependency" else ports
                yield _Arrow(link.source, node.id, link.kind, _labelled(name, link.condition))
        for case in node.cases:
            label = case.condition.source if case.condition else "otherwise"
            yield _Arrow(node.id, case.target, "case", label)
        for route in node.handlers:
            yield _Arrow(node.id, route.target, "error", _labelled("on error", route.condition))
        for route in node.compensators:
            yield _Arrow(node.id, route.target, "compensation", _labelled("undone by", route.condition))
        if node.loop:
            yield _Arrow(node.id, node.loop.body, "body", "repeats")


def _labelled(name: str, condition: Expression | None) -> str:
    return f"{name} if {condition.source}".strip() if condition else name


def _clip(text: str) -> str:
    line = "".join(character for character in " ".join(text.split()) if character.isprintable())
    return line if len(line) <= _LONGEST_LABEL else line[: _LONGEST_LABEL - 3] + "..."


def _mermaid_text(lines: list[str]) -> str:
    escaped = (re.sub(r"[^\w .,\-]", lambda match: f"#{ord(match[0])};", _clip(line)) for line in lines)
    return '"' + "<br/>".join(escaped) + '"'


def _dot_text(lines: list[str]) -> str:
    escaped = (re.sub(r'["\\]', r"\\\g<0>", _clip(line)).replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'
