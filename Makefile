PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
OLDEST_RAY := 2.58
ON_EVERY_RAY := tests/_ray tests/test_contract.py

# Modules are compiled when first imported. Without that cache, every Ray worker would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint release bench models stores

demo: .venv/.demo
	$(BIN)/python -m examples.demo

test: models
	$(BIN)/python -m pytest -q -rfEs --durations=15 --numprocesses 2 --dist loadgroup

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

release: models .venv/oldest-ray stores
	$(BIN)/python -m devtools.models --release
	ALL_EXAMPLES=1 $(BIN)/python -m pytest -q -m 'release or hypothesis'
	PYTHONPATH=$(CURDIR)/.venv/oldest-ray $(BIN)/python -m pytest -q $(ON_EVERY_RAY)
	$(BIN)/python -m release_tests

bench: models .venv/peers .venv/seaweedfs
	$(BIN)/python -m devtools.models --release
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

models: .venv/.dev
	$(BIN)/python -m devtools.models

# Only the benchmarks' own processes import these. What else they need, the tests have.
.venv/peers: | .venv/.dev
	$(INSTALL) --no-deps --target $@ daft spdl spdl-core spdl-io litdata tifffile obstore

# The release tests' S3 server.
.venv/seaweedfs: | $(BIN)/python
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge seaweedfs

# What devtools/stores.py starts.
stores: .venv/seaweedfs .venv/azurite .venv/rclone .venv/emulators

.venv/azurite: | $(BIN)/python
	npm install --silent --no-audit --no-fund --prefix $@ azurite

.venv/rclone: | $(BIN)/python
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge rclone

.venv/emulators: | $(BIN)/python
	$(INSTALL) --target $@ gcp-storage-emulator mfusepy

.venv/oldest-ray: .venv/.dev
	rm -rf $@
	$(INSTALL) --no-deps --target $@ 'ray==$(OLDEST_RAY).*'
