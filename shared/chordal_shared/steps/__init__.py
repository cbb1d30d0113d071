"""The API that steps are written against, and how a worker finds and calls them.

A step's author meets `definition` (`@step`), `context`, `verdicts`, `resources` and `artifacts`. A worker
finds steps through `registry`, and gives them their inputs through `signature`. Start at `definition`.

`composition` has what a workflow does with a step, such as `map`. `interface` says what types a function
takes and gives, `hints` what those mean for ports, and `conversion` turns their values into JSON and back.
"""
