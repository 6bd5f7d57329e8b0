PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile

# Modules are compiled when first imported. Without that cache, every Ray worker would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint release bench

demo: .venv/.demo
	$(BIN)/python -m examples.demo

test: .venv/.models
	$(BIN)/python -m pytest -q --durations=15

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

release: .venv/.models
	$(BIN)/python -m pytest -q -m release
	$(BIN)/python -m release_tests

bench: .venv/.models
	$(BIN)/python -m benchmarks $(SUITES)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[demo]'
	touch $@

# The tests use only these peers' readers and writers, which need none of their many dependencies.
.venv/.dev: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps datatrove==0.10.1 megatron-core==0.16.1
	touch $@

.venv/.models: devtools/models.py .venv/.dev
	$(BIN)/python -m devtools.models
	touch $@
