PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint check-page

run: .venv/requirements.installed
	$(BIN)/python train.py --config shakespeare
	$(BIN)/python sample.py

test: .venv/requirements-dev.installed
	$(BIN)/python -m pytest -q

lint: .venv/requirements-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The page's own checks. They need Chromium and Node.js.
check-page: .venv/requirements-dev.installed node_modules
	npx biome ci --error-on-warnings
	npx tsc
	$(BIN)/python -m pytest -q -m browser

node_modules: package.json
	npm install --no-package-lock --no-audit --no-fund
	touch $@

.venv/%.installed: %.txt requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -r $<
	touch $@
