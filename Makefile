# Each target creates .venv and installs its dependencies on first use.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
DATA ?= data/masa
BIN := .venv/bin
CORE := .venv/core-$(PYTHON_VERSION)
DEV := .venv/dev-$(PYTHON_VERSION)

.PHONY: demo test lint docs bench-cuda

demo: $(CORE)
	$(BIN)/agl run demo

test: $(DEV)
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

docs: $(DEV)
	$(BIN)/zensical build --clean --strict

bench-cuda: $(CORE)
	$(BIN)/agl bench --device cuda --only cuda --data $(DATA) --out runs/bench-cuda

# Also replaces a .venv that another Python version created.
$(BIN)/python$(PYTHON_VERSION):
	@$(PYTHON) -V 2>/dev/null | grep -qF 'Python $(PYTHON_VERSION).' || { \
		echo "$(PYTHON) is not Python $(PYTHON_VERSION): run 'uv python install $(PYTHON_VERSION)' or 'pyenv install $(PYTHON_VERSION)', or pass PYTHON=PATH" >&2; \
		exit 1; }
	$(PYTHON) -m venv --clear .venv

$(CORE): pyproject.toml | $(BIN)/python$(PYTHON_VERSION)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(DEV): pyproject.toml | $(BIN)/python$(PYTHON_VERSION)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(CORE)
