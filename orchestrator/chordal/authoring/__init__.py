"""Workflows written in Python, which become HarnessXML. Start at `builder.Workflow`.

`operators` builds expressions, `writer` writes the XML, and `options` and `mistakes` refuse what is wrong.
"""
