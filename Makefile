PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile
READY := $(VENV)/.ready
READY_TO_TEST := $(VENV)/.ready-to-test

.PHONY: demo test lint bench chaos soak protos format

demo: $(READY)
	$(BIN)/python examples/parameter_server.py

# The simulated device takes over torch.accelerator, so its tests get processes of their own.
test: lint
	$(PYTEST) --ignore=tests/sim
	$(PYTEST) tests/sim

lint: $(READY_TO_TEST)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/generate_protos.py --check

bench: $(READY_TO_TEST)
	$(BIN)/python benchmarks/everything.py $(ARGS)

# Needs root, iproute2 and nftables.
chaos: $(READY)
	$(BIN)/python -m tools.chaos

soak: $(READY_TO_TEST)
	$(BIN)/python -m tools.soak

protos: $(READY_TO_TEST)
	$(BIN)/python tools/generate_protos.py

format: $(READY_TO_TEST)
	$(BIN)/ruff check --fix --select I .
	$(BIN)/ruff format .

$(READY): constraints.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11" or 0)'
	@echo "Installing into $(VENV). The first time, this takes a minute or more."
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[examples]'
	@touch $@

$(READY_TO_TEST): $(READY) tools/development.txt tools/protoc.txt
	$(INSTALL) --requirement tools/development.txt
	$(INSTALL) --no-deps --requirement tools/protoc.txt
	@touch $@
