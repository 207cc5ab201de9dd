PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint

run: .venv/requirements.installed
	$(BIN)/python train.py --config shakespeare
	$(BIN)/python sample.py

test: .venv/requirements-dev.installed
	$(BIN)/python -m pytest -q

lint: .venv/requirements-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/%.installed: %.txt requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -r $<
	touch $@
