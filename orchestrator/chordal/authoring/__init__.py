"""Workflows written in Python, which become HarnessXML. `typed` has `@workflow`, which is built on `builder`.

`operators` builds expressions, `writer` and `markup` write the XML, and `options` and `mistakes` refuse what
is wrong.
"""
