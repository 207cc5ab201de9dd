PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test dev lint check-page

run:
	$(PYTHON) quickstart.py

test:
	$(PYTHON) quickstart.py test

dev:
	$(PYTHON) quickstart.py install dev

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The page's own checks. They need Node.js and three browsers: see .ci/run.
check-page: dev node_modules
	npx biome ci --error-on-warnings
	npx tsc
	$(BIN)/python -m pytest -q -n2 -m browser

node_modules: package.json
	npm install --no-package-lock --no-audit --no-fund
	touch $@
