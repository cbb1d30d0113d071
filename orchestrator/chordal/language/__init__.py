"""HarnessXML, from a document's bytes to the immutable plan that a run follows.

`document` reads the XML, `expressions` parses and evaluates `${ }`, `validation` applies the rules, and
`planning` writes the plan. Start at `planning.planner.plan_document`, which calls the others in that order.
"""
