PYTHON ?= python3
BIN := .venv/bin
PACKAGES := kernels layers loops scripts
PYTEST := $(BIN)/pytest -n 2 --dist worksteal
DEFAULT_XLA_TESTS := tests/integration/test_examples.py tests/integration/test_conformance.py

.PHONY: train test test-slow lint docs benchmark clean

train: .venv/installed
	$(BIN)/fusetape train $(FLAGS)

test: .venv/installed
	$(PYTEST)

# The examples and the conformance test need XLA's default flags, which tests/conftest.py otherwise replaces.
test-slow: .venv/installed
	$(PYTEST) -m slow $(addprefix --ignore=,$(DEFAULT_XLA_TESTS))
	XLA_FLAGS= $(PYTEST) -m '' $(DEFAULT_XLA_TESTS)
	TF_USE_LEGACY_KERAS=1 $(PYTEST) -m '' tests/layers/test_keras.py -k tf_keras

# mypy follows imports between the directories only if it sees them inside a package named fusetape.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .typing/fusetape
	for package in $(PACKAGES); do ln -sfn ../../$$package .typing/fusetape/$$package; done
	MYPYPATH=.typing $(BIN)/mypy -p fusetape
	MYPYPATH=.typing $(BIN)/mypy examples benchmarks

docs: .venv/installed
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs/api build/api

benchmark: .venv/installed
	$(BIN)/pip install --quiet --editable '.[benchmark]'
	$(BIN)/python benchmarks/run.py $(SECTIONS)

clean:
	rm -rf .venv .typing build dist *.egg-info

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@
