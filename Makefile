# Every target sets up what it needs. PYTHON=... chooses the interpreter; ARGS=... goes to the command.
# Paths here are relative, because make cannot handle a space in one.
# Tests start thousands of processes, and each would compile the source anew if Python wrote no bytecode.
unexport PYTHONDONTWRITEBYTECODE
RUN = PATH="$$PWD/.venv/bin:$$PATH" .venv/bin/python
.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help demo check test test-long lint bench chaos chaos-replicated families interleavings redis

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /make \1: /p' Makefile

demo: .venv/.has-chordal redis ## Pay 200 sellers while a worker is killed
	$(RUN) examples/payouts/demo.py $(ARGS)

check: .venv/.has-test ## Run the tests that need no server, in under a minute
	$(RUN) -m pytest -n auto --maxprocesses 8 --dist worksteal -q --no-servers $(ARGS)

test: .venv/.has-test redis ## Run the tests
	$(RUN) -m pytest -n auto --maxprocesses 12 --dist worksteal $(ARGS)

test-long: .venv/.has-test redis ## Run the tests that are too slow for `make test`
	$(RUN) -m pytest -n 2 -m long --timeout 900 $(ARGS)

lint: .venv/.has-lint ## Check style, types and the direction of imports
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

bench: .venv/.has-bench redis ## Run the benchmarks (ARGS=--short for five minutes of them)
	@sh scripts/ensure-peers.sh
	-@sh scripts/ensure-valkey.sh
	PATH="$$PATH:$$PWD/.tools/bin"; $(RUN) benchmarks/run.py $(ARGS)

chaos: .venv/.has-test redis ## Run workflows under random kills and check every effect
	$(RUN) tests/chaos/soak.py $(ARGS)

chaos-replicated: .venv/.has-test ## Pay 20,000 times while Redis fails over, and check every effect
	@sh scripts/ensure-valkey.sh
	$(RUN) tests/chaos/failovers.py $(ARGS)

families: .venv/.has-test redis ## Check 2,000 seeded families of rich workflows on a virtual fleet
	$(RUN) tests/chaos/virtual_soak.py $(ARGS)

interleavings: .venv/.has-test redis ## Check 100,000 seeded interleavings on the ledger
	$(RUN) tests/chaos/interleavings.py $(ARGS)

redis: .venv/pyvenv.cfg
	@sh scripts/ensure-redis.sh

.venv/pyvenv.cfg:
	@sh scripts/make-venv.sh

.venv/.has-chordal: pyproject.toml .venv/pyvenv.cfg
	.venv/bin/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/.has-test: pyproject.toml .venv/pyvenv.cfg
	.venv/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[test]'
	@touch $@ .venv/.has-chordal

.venv/.has-bench: pyproject.toml .venv/pyvenv.cfg
	.venv/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[bench]'
	@touch $@ .venv/.has-chordal

.venv/.has-lint: pyproject.toml .venv/pyvenv.cfg
	.venv/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[test,lint]'
	@touch $@ .venv/.has-test .venv/.has-chordal
