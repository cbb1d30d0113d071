import os
import random
import subprocess
import sys

from chordal.language.findings import InvalidDocument
from chordal.language.planning.planner import plan_document
from chordal_shared.model.plan import Environment, Retry, Security, Timeout
from support.documents import (
    check_plan,
    config,
    data,
    decision,
    document,
    edge,
    gives,
    guard,
    links,
    loop,
    node,
    ours,
    planned,
    tag,
    takes,
)

A, B, C, D = (node(name, gives()) for name in "abcd")
RACE = node("j", type="barrier", joinPolicy="any")


def entries(nodes):
    return [name for name, each in nodes.items() if each.entry]


def test_case_targets_bodies_handlers_and_compensators_never_start():
    nodes = planned(
        *(decision("pick", "a", "l"), A, loop("l", "b"), B, C, D, node("stray", compensates="a")),
        *(edge("a", "c", "error"), edge("a", "d", "compensation")),
    )
    assert entries(nodes) == ["pick"]
    assert [name for name, each in nodes.items() if not each.flows] == ["b", "d", "stray"]
    assert (links(nodes["a"]), links(nodes["d"])) == ([("case", "pick")], [])


def test_a_named_entry_starts_at_once_and_other_roots_do_not():
    nodes = planned(A, B, C, edge("a", "b"), edge("b", "c"), edge("a", "c"), entry="b")
    assert (entries(nodes), nodes["b"].sources, nodes["a"].targets) == (["b"], 0, ("c",))


def test_an_invariant_is_a_prerequisite_of_each_outermost_loop():
    nodes = planned(
        *(A, B, loop("outer", "inner"), loop("inner", "body"), loop("other", "body"), node("body", takes())),
        *(data("a", "body", condition="${b.v}"), edge("inner", "body")),
    )
    for name in ("outer", "other"):
        [link] = nodes[name].links
        assert (link.kind, link.source, link.required, link.condition.source) == (
            "invariant",
            "a",
            True,
            "${b.v}",
        )
        assert nodes[name].entry and nodes[name].awaits == ("b",)
    assert (links(nodes["inner"]), links(nodes["body"])) == ([], [("data", "a")])


def test_a_bodys_handlers_are_members_and_may_also_run_on_their_own():
    nodes = planned(
        *(A, B, C, D, loop("l", "b"), node("h", takes(), guard("index > 0")), data("a", "h")),
        *(edge("b", "h", "error"), edge("h", "c", "error"), edge("d", "c", "error")),
    )
    assert (nodes["h"].flows, nodes["h"].owners, links(nodes["h"])) == (False, ("l",), [("data", "a")])
    assert (nodes["c"].flows, nodes["c"].owners, links(nodes["c"])) == (True, ("l",), [("error", "d")])
    assert [(link.kind, link.required) for link in nodes["l"].links] == [("invariant", False)]


def test_an_edge_out_of_a_compensator_stays_as_a_link_that_is_never_satisfied():
    nodes = planned(A, B, C, edge("a", "b", "compensation"), edge("b", "c"), edge("a", "b", "dependency"))
    assert (nodes["b"].flows, nodes["b"].sources, links(nodes["c"])) == (False, 0, [("control", "b")])


def test_error_edges_that_would_close_a_cycle_are_left_out():
    nodes = planned(
        *(C, B, A, D, edge("d", "a"), edge("a", "a", "error"), edge("c", "a", "error")),
        *(edge("a", "b", "error"), edge("b", "c", "error"), edge("c", "d", "error")),
        entry="d",
    )
    assert {name: [route.target for route in nodes[name].handlers] for name in "abc"} == {
        "a": ["b"],
        "b": ["c"],
        "c": [],
    }


def test_a_link_is_bypassed_when_a_handler_path_also_leads_there():
    nodes = planned(A, B, C, D, edge("a", "b"), edge("a", "c", "error"), edge("c", "b"), edge("a", "d"))
    assert [link.bypassed for link in nodes["b"].links + nodes["d"].links] == [True, False, False]


def test_bypasses_are_the_same_for_a_node_with_many_handlers_and_successors():
    fans = [edge("s", name, kind) for kind, ids in (("error", "hik"), ("control", "abcd")) for name in ids]
    nodes = planned(*map(node, "sabcdhik"), *fans, edge("i", "b"))
    assert [name for name in "abcd" if nodes[name].links[0].bypassed] == ["b"]


def test_an_expression_awaits_what_its_links_do_not_already_wait_for():
    reads, edges = guard("a.v and b.v"), (edge("a", "z"), edge("c", "z", condition="${c.v and d.v}"))
    nodes = planned(A, B, C, D, node("z", reads), *edges)
    assert (nodes["z"].awaits, nodes["z"].links[1].awaits) == (("b",), ("d",))
    assert planned(A, B, C, D, node("z", reads, joinPolicy="any"), *edges)["z"].awaits == ("a", "b")


def test_a_read_of_a_body_awaits_the_loops_that_can_come_first():
    nodes = planned(
        *(
            A,
            loop("first", "a"),
            loop("second", "a"),
            node("between", guard("a.v")),
            node("after", guard("a.v")),
        ),
        edge("between", "second"),
    )
    assert nodes["a"].owners == ("first", "second")
    assert (nodes["between"].awaits, nodes["after"].awaits) == (("first",), ("first", "second"))


def test_a_members_reads_are_awaited_by_its_loop_and_a_loop_may_test_its_body():
    nodes = planned(A, node("b", gives(), guard("a.v")), loop("l", "b", kind="until", while_="${b.v}"))
    assert (nodes["l"].awaits, nodes["b"].awaits) == (("a",), ())


def test_a_compensator_reads_anything_and_awaits_nothing():
    undo = node("undo", guard("a.v and b.v and index > 0"))
    nodes = planned(
        A, B, undo, loop("l", "a"), edge("l", "b"), edge("a", "undo", "compensation", condition="${b.v}")
    )
    assert (nodes["undo"].sources, nodes["l"].awaits) == (0, ())


def test_a_wait_watches_what_it_reads():
    nodes = planned(A, node("w", tag("wait", until="${a.v}"), type="wait"))
    assert (nodes["w"].wait.watches, nodes["w"].awaits, nodes["a"].watchers) == (("a",), (), ("w",))


def test_an_edges_condition_sees_its_sources_config():
    nodes = planned(node("a", config(on="true")), B, edge("a", "b", condition="${config.on}"))
    assert nodes["b"].links[0].condition.tree == ["const", True]


def test_a_races_losers_are_the_nodes_that_serve_nothing_else():
    branches = [edge(*pair) for pair in ("sa", "ab", "bj", "sc", "cj", "cd")]
    assert set(planned(node("s"), A, B, C, D, RACE, *branches)["j"].losers) == {"a", "b"}
    needy = node("j", takes(), joinPolicy="any")
    assert planned(A, B, C, needy, edge("a", "b"), data("b", "j"), edge("c", "j"))["j"].losers == ("c",)
    assert (
        planned(A, B, node("j", joinPolicy="quorum", quorum=1), edge("a", "j"), edge("b", "j"))["j"].losers
        == ()
    )


def test_a_loop_can_lose_a_race_through_its_bodys_edge():
    assert set(planned(A, B, loop("l", "b"), RACE, edge("a", "j"), edge("b", "j"))["j"].losers) == {"a", "l"}


def test_a_row_of_races_lists_each_loser_once():
    parts = [node("j0")]
    for n in range(1, 50):
        parts += [node(f"a{n}"), node(f"b{n}"), node(f"j{n}", joinPolicy="any")]
        parts += [
            edge(*pair) for side in "ab" for pair in ((f"j{n - 1}", f"{side}{n}"), (f"{side}{n}", f"j{n}"))
        ]
    assert set(planned(*parts)["j49"].losers) == {"a49", "b49"}


def test_ports_of_sources_and_sinks_name_the_runs_inputs_and_outputs():
    source = document(
        *(node("a", gives("day"), type="source"), node("b", gives("day"), type="source")),
        *(node("c", gives("n"), type="source"), node("d", gives("m"), type="source", impl="x")),
        node("end", takes("total", value="1"), type="sink"),
    )
    graph = plan_document(source).plan.graphs[0]
    assert graph.inputs == {"a.day": ("a", "day"), "b.day": ("b", "day"), "n": ("c", "n")}
    assert graph.outputs == {"total": ("end", "total")}


def test_impl_is_set_only_where_a_step_is_called():
    nodes = planned(
        *(node("a", type="barrier", impl="x"), node("b"), node("c", type="human", impl="tell")),
        node("d", tag("resourceRef", ref="m"), type="inference"),
        before=tag("resources", tag("resource", id="m", type="model")),
    )
    assert [each.impl for each in nodes.values()] == [None, None, "tell", "chordal.inference"]
    assert nodes["d"].resources == (("m", "m"),)


def test_a_loop_keeps_its_retry_only_if_all_that_it_holds_is_idempotent():
    policies = (
        tag("retry", maxAttempts=3, maxDelay="P1DT1M0.5S", retryOn=" timeout "),
        tag("timeout", duration="PT1H"),
    )
    for idempotent, retry in (("1", Retry(3, max_delay=86_460.5, retry_on=("timeout",))), ("0", None)):
        nodes = planned(loop("l", "m", *policies), loop("m", "a"), node("a", idempotent=idempotent))
        assert (nodes["l"].retry, nodes["l"].timeout) == (retry, Timeout(3600))


def test_a_nodes_settings_are_laid_over_the_documents():
    own = (
        '<c:priority level="high"/><c:queue name="gpu"/>'
        '<c:limit name="bank" rate="5" per="PT1M" key="${c.v}"/>'
        '<c:effects><c:service name="bank"/><c:network/></c:effects>'
        '<c:environment image="py:3"><c:variable name="TZ"/><c:package name="numpy"/></c:environment>'
    )
    nodes = planned(
        *(node("a", tag("security", principal="payer"), ours(own), impl="x"), C),
        node("b", impl="x", idempotent="false"),
        before=tag("security", principal="all", isolation="process"),
        after=ours('<c:queue name="etl"/><c:cache/><c:limit name="db" concurrency="2"/>'),
    )
    a, b = nodes["a"], nodes["b"]
    assert (a.queue, a.priority, a.cache, a.effects) == ("gpu", "high", True, ("network", "service:bank"))
    assert (b.queue, b.priority, b.cache, b.effects) == ("etl", "normal", False, None)
    assert [(it.name, it.concurrency, it.rate, it.per) for it in a.limits] == [
        ("db", 2, None, 1),
        ("bank", None, 5, 60),
    ]
    assert (a.awaits, a.environment) == (("c",), Environment(("TZ",), ("numpy",), "py:3"))
    assert a.security == Security(principal="payer", isolation="process")


def random_document(chance):
    names = [f"n{index}" for index in range(chance.randint(2, 8))]

    def read():
        return f"{chance.choice(names)}.v"

    def after(name):
        return chance.choice((chance.random() < 0.9 and names[names.index(name) + 1 :]) or names)

    parts = []
    for name in names:
        ports = takes(required="false"), gives(), guard(read()) * (chance.random() < 0.15)
        kinds = [
            node(name, *ports, joinPolicy=chance.choice(["all", "any"])),
            loop(name, after(name), *ports),
            loop(name, after(name), *ports, kind="while", while_=f"${{{read()}}}"),
            node(name, *ports, tag("wait", until=f"${{{read()}}}"), type="wait"),
            decision(name, after(name), after(name)),
        ]
        parts += chance.choices(kinds, [10, 2, 1, 1, 1])
    for source in chance.choices(names[:-1], k=chance.randint(0, len(names))):
        kind = chance.choice(["control", "dependency", "error", "error", "compensation", "data"])
        condition = {"condition": f"${{{read()}}}"} if chance.random() < 0.15 else {}
        target = chance.choice(names) if kind == "error" else after(source)
        parts.append(
            data(source, target, **condition) if kind == "data" else edge(source, target, kind, **condition)
        )
    return document(*parts, **({"entry": chance.choice(names)} if chance.random() < 0.2 else {}))


def test_any_random_document_is_refused_or_gives_a_plan_that_can_end():
    chance = random.Random(4)
    valid = 0
    for _ in range(3000):
        try:
            plan = plan_document(random_document(chance)).plan
        except InvalidDocument:
            continue
        check_plan(plan)
        valid += 1
    assert valid > 300


def test_a_long_line_with_distant_reads_needs_no_recursion():
    size = 5000
    parts = [node(f"n{n}", gives(), guard(f"n{n // 2}.v") * bool(n)) for n in range(size)]
    nodes = planned(*parts, *[edge(f"n{n}", f"n{n + 1}") for n in range(size - 1)])
    assert nodes["n4999"].awaits == ("n2499",)


def test_a_plan_is_the_same_in_every_process():
    script = """
from chordal import Workflow
from chordal.language.planning.planner import plan_document

flow = Workflow("shared-body")
rate = flow.task("rate", "rate", outputs=["value"])
body = flow.task("body", "body", inputs={"rate": rate["value"]})
for name in "abcde":
    flow.repeat(name, 2, body)
print(plan_document(flow.to_bytes()).plan.fingerprint)
"""
    seeds = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    first, second = (subprocess.check_output([sys.executable, "-c", script], env=each) for each in seeds)
    assert first == second
