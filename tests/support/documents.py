"""Short ways to write documents, and to look at what validation and planning make of them."""

import json
from collections import Counter
from graphlib import TopologicalSorter
from xml.sax.saxutils import quoteattr

import msgspec

from chordal.language.planning.planner import plan_document
from chordal.language.validation.validator import validate_documents
from chordal_shared.model.plan import Plan
from support.servers import ROOT

NAMESPACE = "https://harnessxml.com/spec/1.0"


def cases(kind):
    return [
        json.loads(line) for line in (ROOT / "tests" / "cases" / f"{kind}.jsonl").read_bytes().splitlines()
    ]


def tag(element, /, *children, **attributes):
    """A trailing underscore is dropped from an attribute's name, for `from_` and `while_`."""
    written = "".join(f" {key.rstrip('_')}={quoteattr(str(value))}" for key, value in attributes.items())
    return f"<{element}{written}>{''.join(children)}</{element}>"


def node(id, *children, type="task", **attributes):
    return tag("node", *children, id=id, type=type, **attributes)


def edge(source, target, type="control", **attributes):
    return tag("edge", from_=source, to=target, type=type, **attributes)


def data(source, target, port="x", **attributes):
    return edge(source, target, "data", fromPort="v", toPort=port, **attributes)


def takes(name="x", **attributes):
    return tag("inputs", tag("input", name=name, **attributes))


def gives(name="v", **attributes):
    return tag("outputs", tag("output", name=name, **attributes))


def config(**properties):
    return tag("config", *[tag("property", name=name, value=value) for name, value in properties.items()])


def guard(test):
    return tag("guard", when=f"${{{test}}}")


def loop(id, body, *children, **attributes):
    attributes = attributes if "kind" in attributes else {"kind": "times", "count": 2, **attributes}
    return node(id, *children, tag("loop", tag("body", ref=body), maxIterations=5, **attributes), type="loop")


def decision(id, chosen, otherwise, test="true"):
    routes = tag("case", when=f"${{{test}}}", to=chosen), tag("otherwise", to=otherwise)
    return node(id, tag("cases", *routes), type="decision")


def ours(content):
    return f'<extension namespace="urn:chordal:1" xmlns:c="urn:chordal:1">{content}</extension>'


def document(*parts, before="", after="", **attributes):
    """Nodes and edges in any order. Each is on a line of its own, and the first node is on line 2."""
    nodes = "".join(f"\n{part}" for part in parts if part.startswith("<node"))
    edges = "".join(f"\n{part}" for part in parts if not part.startswith("<node"))
    attributes = {"xmlns": NAMESPACE, "id": "w", "specVersion": "1.0", **attributes}
    return tag("harness", before, tag("nodes", nodes), tag("edges", edges), after, **attributes).encode()


def findings(source):
    return validate_documents({"w.hxml": source})


def errors(*parts, **options):
    return [found.code for found in findings(document(*parts, **options)) if found.severity == "error"]


def warnings(*parts, **options):
    """The warnings of a document that must be valid."""
    found = findings(document(*parts, **options))
    assert [str(each) for each in found if each.severity == "error"] == []
    return [each.code for each in found]


def planned(*parts, **options):
    plan = plan_document(document(*parts, **options)).plan
    check_plan(plan)
    return plan.graphs[0].nodes


def links(planned_node):
    return [(link.kind, link.source) for link in planned_node.links]


def check_plan(plan):
    """What the runtime relies on in every plan."""
    assert msgspec.json.decode(msgspec.json.encode(plan), type=Plan) == plan
    for graph in plan.graphs:
        nodes = graph.nodes
        sources = {}
        for name, each in nodes.items():
            read = [other for link in each.links for other in link.awaits]
            sources[name] = {*(link.source for link in each.links), *read, *each.awaits, *each.owners}
            assert each.sources == len(sources[name])
            assert each.flows or not (each.entry or each.awaits)
            assert not each.entry or all(link.kind == "invariant" for link in each.links)
            assert not each.loop or name in nodes[each.loop.body].owners
            for route in each.handlers:
                assert set(each.owners) <= set(nodes[route.target].owners)
                if each.flows:
                    assert ("error", name) in links(nodes[route.target])
        arrivals = Counter((name, target) for name, each in nodes.items() for target in each.targets)
        assert arrivals == Counter((source, name) for name in nodes for source in sources[name])
        assert graph.roots == tuple(name for name in nodes if not sources[name])
        watches = {(other, name) for name, each in nodes.items() if each.wait for other in each.wait.watches}
        assert watches == {(name, watcher) for name, each in nodes.items() for watcher in each.watchers}
        for other, name in watches:
            sources[name].add(other)
        TopologicalSorter(sources).prepare()
