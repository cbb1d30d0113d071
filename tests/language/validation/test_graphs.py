import random

from chordal.language.validation import graphs


def random_graph(chance, size, acyclic):
    names = [f"n{index}" for index in range(size)]
    pools = {name: names[index + 1 : index + 9] if acyclic else names for index, name in enumerate(names)}
    return {
        name: chance.choices(pool, k=chance.randint(0, 3)) if pool else [] for name, pool in pools.items()
    }


def test_batched_reachability_agrees_with_a_search_from_each_node(monkeypatch):
    monkeypatch.setattr(graphs, "_SOURCES_PER_SWEEP", 7)
    chance = random.Random(2)
    for _ in range(10):
        successors = random_graph(chance, 80, acyclic=True)
        dag = graphs.AcyclicGraph(successors, graphs.topological_order(successors))
        expected = {(name, other) for name in successors for other in graphs.reachable(successors, [name])}
        assert dag.connected((name, other) for name in successors for other in successors) == expected


def test_a_component_is_the_nodes_that_reach_each_other():
    chance = random.Random(3)
    for _ in range(50):
        successors = random_graph(chance, 15, acyclic=False)
        component = graphs.components(successors)
        reach = {name: graphs.reachable(successors, [name]) for name in successors}
        for name in successors:
            mutual = {other for other in reach[name] if name in reach[other]}
            assert mutual == {other for other in successors if component[other] == component[name]}
