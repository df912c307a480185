PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test lint bench protos format

demo: $(READY)
	$(BIN)/python examples/parameter_server.py

# The simulated device takes over torch.accelerator, so its tests get a process of their own.
test: lint
	$(BIN)/python -m pytest --ignore=tests/sim
	$(BIN)/python -m pytest tests/sim

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/generate_protos.py --check

bench: $(READY)
	$(BIN)/python benchmarks/rpc.py

protos: $(READY)
	$(BIN)/python tools/generate_protos.py

format: $(READY)
	$(BIN)/ruff check --fix --select I .
	$(BIN)/ruff format .

$(READY): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "cudarpc needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps -r tools/requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation -e .
	touch $@
