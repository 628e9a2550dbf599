PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-integrations test-wheel lint bench

demo: .venv/.base
	$(BIN)/shardify demo

test: .venv/.test
	$(BIN)/python -m pytest

# Ray, Accelerate, Lightning, wids and Hugging Face datasets, each the real thing.
test-integrations: .venv/.integrations
	$(BIN)/python -m pytest -m integration

test-wheel: .venv/.base
	bash .ci/check-wheel

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv-peers/.ready
	.venv-peers/bin/python -m benchmarks.compare $(ARGS)

.venv/.base: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.test .venv/.integrations: .venv/.%: .venv/.base
	$(INSTALL) --editable ".[$*]"
	touch $@

.venv-peers/.ready: pyproject.toml constraints.txt benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement benchmarks/requirements.txt --editable ".[audio]"
	@# Mosaic caps xxhash, which it does not use here, at a release that is slower than the one our users get.
	.venv-peers/bin/pip install --quiet --no-deps --upgrade --constraint constraints.txt xxhash
	touch $@
