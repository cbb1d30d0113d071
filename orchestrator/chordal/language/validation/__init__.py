"""Every rule that can be checked before a workflow runs. Start at `analysis.analyse`.

A document goes through five stages. Each reports its own findings, and leaves its result for the later
stages and for the planner, so no question about the graph is answered twice.

1. `index` finds the declarations by name.
2. `declarations`, `extensions` and `wiring` check what needs no order among the nodes.
3. `control_flow` orders the nodes, and works out what starts each. `roles` checks the result.
4. `expressions` compiles every `${ }`. `text_warnings` and `output_warnings` look for likely mistakes.
5. `dependencies` makes each node wait for the outputs that its expressions read.

An error does not end the analysis, so that one pass reports everything. A rule therefore gets faulty
documents too: a name may lead nowhere, and an attribute that was refused has a stand-in value. Nor may a rule
recurse along the graph or search it once for each node, since there may be 200,000 nodes. `graphs` has what
is safe to use.

To add a rule, give its code a title in `language.codes`, and call `report.error` or `report.warn` in the
earliest stage that knows enough.
"""
