#!/bin/sh
# Installs the lowest version of each dependency that pyproject.toml allows, and runs a few tests that
# between them use every one. Arguments replace that choice of tests: `tests` runs them all.
set -eu
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
.venv/bin/python -m pip install --quiet --disable-pip-version-check uv
install() { .venv/bin/uv pip install --quiet --python "$scratch" --only-binary :all: "$@"; }
.venv/bin/uv venv --quiet --python .venv/bin/python "$scratch"
install --resolution lowest-direct --editable '.[postgres,s3,otel]'
install --editable '.[test]' # Adds the newest test tools, and keeps what is there.

[ $# -gt 0 ] || set -- \
    tests/deploy/test_dependencies.py \
    tests/ledger/test_writes.py \
    tests/ledger/test_servers.py::test_a_server_that_will_not_tell_needs_the_operator_s_word \
    tests/ledger/test_servers.py::test_tls_works_and_its_certificate_is_checked \
    tests/operating/test_timetables.py \
    tests/document/test_signing.py \
    tests/steps/test_definition.py \
    tests/settings \
    tests/simulation/test_examples.py \
    tests/adapters/test_http.py \
    tests/adapters/test_postgres.py \
    tests/observability/test_reporting.py \
    tests/effects/test_demo.py
PATH="$scratch/bin:$PATH" python -m pytest -q -n auto --maxprocesses 4 --dist loadfile "$@"
