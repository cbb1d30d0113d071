"""The API that steps are written against, and how a worker finds and calls them.

A step's author meets `definition` (`@step`), `context`, `verdicts`, `resources` and `artifacts`. A worker
finds steps through `registry`, and gives them their inputs through `signature`. Start at `definition`.
"""
