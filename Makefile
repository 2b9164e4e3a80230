# Needs only Python 3.11+ and make. ARGS goes to the command: make run ARGS="--port 9000".

VENV ?= .venv
BIN := $(VENV)/bin
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)

.PHONY: run test lint bench parts browser

run: $(VENV)/installed
	@exec $(BIN)/llm-server serve $(ARGS)

test: parts browser
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.gateways $(ARGS)

# Tests would fetch these themselves, but inside their time limit and with the progress hidden.
parts: $(VENV)/installed-dev
	$(BIN)/python -m tests.support.parts

browser: $(VENV)/installed-dev
	@command -v chromium || command -v chromium-browser || $(BIN)/playwright install --only-shell chromium \
		|| echo "No Chromium, so the browser tests will fail. Install one with the system's package manager."

$(VENV)/installed: setup.cfg pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	@touch $@

$(VENV)/installed-dev: setup.cfg pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	@touch $@ $(VENV)/installed

$(BIN)/pip:
	$(or $(PYTHON),$(error Python 3.11 or newer is needed: put it on PATH or set PYTHON)) -m venv $(VENV)
