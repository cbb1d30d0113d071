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
    tests/maintenance/schedules/test_timetables.py \
    tests/language/document/test_signing.py \
    tests/steps/test_definition.py \
    tests/settings \
    tests/adapters/test_http.py \
    tests/adapters/test_postgres.py \
    tests/maintenance/monitoring/test_traces.py \
    tests/web/test_celery_pages.py::test_in_local_mode_it_uses_the_local_server \
    tests/docs/test_demo.py
PATH="$scratch/bin:$PATH" python -m pytest -q -n auto --maxprocesses 4 --dist loadfile "$@"
