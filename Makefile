PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: train test lint

train: $(VENV)/.installed
	$(BIN)/python train.py precision=fp8 strategy=fsdp $(ARGS)

test: $(VENV)/.installed
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.installed: pyproject.toml .python-version
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -e ".[dev]"
# Source only, off the import path: the tests check our calls against it.
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/te-source transformer-engine==2.22.0
	touch $@
