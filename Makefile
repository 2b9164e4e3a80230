# Needs only Python 3.11+ and make. ARGS goes to the command: make run ARGS="--port 9000".

VENV ?= .venv
BIN := $(VENV)/bin
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)

# pip's output is shown only if it fails.
install = @echo "Installing Python packages into $(VENV) (log: $(VENV)/pip.log)"; \
	$(BIN)/pip install --editable $(1) >$(VENV)/pip.log 2>&1 || { cat $(VENV)/pip.log >&2; exit 1; }

.PHONY: run test test-quick test-engine lint bench parts browser bytecode

run: $(VENV)/installed
	@exec $(BIN)/llm-server serve $(ARGS)

# Tests start hundreds of processes. Were this variable set, each would compile all the source.
test test-quick bytecode: export PYTHONDONTWRITEBYTECODE :=

# Four processes on two cores, since many tests wait out a lease or a time limit.
test: parts browser bytecode
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder $(ARGS)

test-quick: $(VENV)/installed-dev
	$(BIN)/pytest --quick -n 2 $(ARGS)

test-engine: $(VENV)/installed-dev
	@$(BIN)/python -m tests.support.engine_check $(or $(URL),$(error Name the engine: make test-engine URL=http://host:8000)) $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	luacheck --quiet llm_server

bench: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.gateways $(ARGS)

# Tests would fetch these themselves, but inside their time limit and with the progress hidden.
parts: $(VENV)/installed-dev
	$(BIN)/python -m tests.support.parts

# Compiles the tests and all that they import once, instead of in each of pytest's processes.
bytecode: $(VENV)/installed-dev
	@test -f $(VENV)/collected || { $(BIN)/pytest --collect-only >/dev/null; touch $(VENV)/collected; }

browser: $(VENV)/installed-dev
	@command -v chromium || command -v chromium-browser || $(BIN)/playwright install --only-shell chromium \
		|| echo "No Chromium, so the browser tests will fail. Install one with the system's package manager."

$(VENV)/installed: setup.cfg pyproject.toml | $(BIN)/pip
	$(call install,.)
	@touch $@

$(VENV)/installed-dev: setup.cfg pyproject.toml | $(BIN)/pip
	$(call install,'.[dev]')
	@touch $@ $(VENV)/installed

$(BIN)/pip:
	$(or $(PYTHON),$(error Python 3.11 or newer is needed: put it on PATH or set PYTHON)) -m venv $(VENV)
