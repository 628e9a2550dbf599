PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PACKAGE := pyproject.toml setup.py constraints.txt $(wildcard loaders/reading/c/*)

.PHONY: demo test test-integrations test-wheel test-asan lint bench bench-gpu

demo: .venv/.base
	$(BIN)/shardify demo

test: .venv/.test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

# Ray, Accelerate, Lightning, wids, Hugging Face datasets and Chromium, each the real thing.
test-integrations: .venv/.integrations
	$(BIN)/python -m pytest -m integration $(ARGS)

# WITH is another Python, and VERSIONS another file of constraints.
test-wheel: .venv/.test
	bash .ci/check-wheel "$(WITH)" "$(VERSIONS)"

# The kernel's tests, on a build that stops at any stray access or undefined behaviour, and at any warning.
test-asan: .venv/.test
	bash .ci/check-kernel

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv-peers/.ready
	.venv-peers/bin/python -m benchmarks.headline $(ARGS)

bench-gpu: .venv-peers/.ready
	.venv-peers/bin/python -m benchmarks.gpu $(ARGS)

.venv/.base: $(PACKAGE)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.test .venv/.integrations: .venv/.%: .venv/.base
	$(INSTALL) --editable ".[$*]"
	touch $@

.venv-peers/.ready: $(PACKAGE) benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement benchmarks/requirements.txt --editable ".[audio]"
	@# Mosaic caps xxhash, which it does not use here, at a release that is slower than the one our users get.
	.venv-peers/bin/pip install --quiet --no-deps --upgrade --constraint constraints.txt xxhash
	touch $@
