PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
RUNTIME_STAMP := .venv/.installed
DEV_STAMP := .venv/.installed-dev
PACKAGE_TREE := build/tree
# For `make constraints`. An empty value keeps every pin that still satisfies pyproject.toml.
UPGRADE ?= --upgrade

.PHONY: install demo test test-slow lint package-tree wheel constraints

install: $(RUNTIME_STAMP)

demo: $(RUNTIME_STAMP)
	$(BIN)/sea-eval demo

test: $(DEV_STAMP)
	$(BIN)/pytest -m "not slow"

# Tests that start servers or a browser (chromium, on the PATH), or kill subprocesses.
test-slow: $(DEV_STAMP)
	$(BIN)/pytest -m slow

lint: $(DEV_STAMP) package-tree
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=$(PACKAGE_TREE) $(BIN)/lint-imports

# Copy the source into its installed layout. mypy and import-linter cannot follow the
# package-dir mapping of pyproject.toml. Tests import the source itself, not this copy.
package-tree:
	rm -rf $(PACKAGE_TREE)
	mkdir -p $(PACKAGE_TREE)
	cp -pR src/sea_eval $(PACKAGE_TREE)/
	cp -pR attackers evaluators flows pipeline $(PACKAGE_TREE)/sea_eval/

wheel: $(DEV_STAMP)
	rm -rf build dist
	$(BIN)/python -m build
	$(BIN)/python .ci/check_wheel.py dist/*.whl

# Resolve one set of versions for every supported Python and platform. Run .ci/run afterwards.
constraints: | $(BIN)/python
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --quiet --all-extras $(UPGRADE) \
		--universal --python-version 3.11 --fork-strategy fewest \
		--no-header --no-annotate --output-file constraints.txt
	@# A constraint needs its environment marker only if the package has several versions.
	awk -F == 'NR == FNR { pins[$$1]++; next } pins[$$1] == 1 { sub(/ ;.*/, "") } 1' \
		constraints.txt constraints.txt > .venv/constraints.txt
	mv .venv/constraints.txt constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(RUNTIME_STAMP): pyproject.toml constraints.txt | $(BIN)/python
	$(PIP_INSTALL) --editable ".[chatglm]"
	touch $@

$(DEV_STAMP): pyproject.toml constraints.txt tests/fetch_weights.py | $(BIN)/python
	$(PIP_INSTALL) --editable ".[dev]"
	@# The reference implementation for tests and benchmarks. Its pins would downgrade requests.
	$(PIP_INSTALL) --no-deps torchattacks==3.5.1
	$(BIN)/python tests/fetch_weights.py
	touch $@ $(RUNTIME_STAMP)
