PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses auto --dist loadgroup

.PHONY: demo docs test test-all lint

demo: .venv/installed
	$(BIN)/truestep ppo-inverse-dynamics --env CartPole-v1 --stop-at-return 475 \
	    --minibatch-size 128 --accumulate 2 \
	    --lr '{kind: exponential, start: 3.0e-3, rate: 0.03, clock: iterations}'

test: .venv/installed-dev
	$(PYTEST) -m "not slow"

test-all: .venv/installed-dev
	$(PYTEST)

docs: .venv/installed-dev
	$(BIN)/python docs/write_settings.py
	$(BIN)/zensical build --strict

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable '.[dev]'
	touch $@
