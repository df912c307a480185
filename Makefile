PYTHON ?= python3

# The tests start hundreds of processes, and each would compile cudarpc anew.
unexport PYTHONDONTWRITEBYTECODE

# Each is set up when a target first needs it. One that is given on the command line is used as it is.
VENV := .venv
CUDA_VENV := .venv-cuda
NEWEST_VENV := .venv-newest
stamp = $(if $(filter file,$(origin $1)),$($1)/$2)
READY := $(call stamp,VENV,.ready) core
READY_TO_TEST := $(call stamp,VENV,.ready-to-test) core

BIN := $(VENV)/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
INSTALL := $(BIN)/python $(PIP_INSTALL) --constraint constraints.txt
# Three workers keep two cores busy, since tests also wait. xdist's own order would leave the slowest files last.
WORKERS := 3
PYTEST := -m pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder
CROSS_SECTION := $(addprefix tests/,huggingface training remat futures replicas calls/test_tensors.py calls/test_remat.py \
	programs/test_definitions.py programs/test_torch_without_rpc.py)
SWEEPS := tests/remat/test_op_samples.py tests/calls/test_huge_messages.py

.PHONY: demo core test test-sweeps test-asan test-cuda test-newest test-trainers test-ssh test-slurm test-kubernetes gpu-check emulator simulator lint bench chaos soak protos format

demo: $(READY)
	$(BIN)/python examples/parameter_server.py

# Compiles only what has changed.
core: $(call stamp,VENV,.ready)
	@$(BIN)/python setup.py --quiet build_ext --inplace

# The simulated device takes over torch.accelerator, so its tests get processes of their own.
test: $(READY_TO_TEST)
	@$(MAKE) --no-print-directory --jobs=2 lint simulator
	$(BIN)/python $(PYTEST) $(addprefix --ignore=,tests/sim tests/trainers $(SWEEPS))
	$(BIN)/python $(PYTEST) tests/sim

test-sweeps: $(READY_TO_TEST)
	$(BIN)/python $(PYTEST) $(SWEEPS)

# In a copy, so that the checkout keeps its own core. Leaks are not looked for, since Python and torch have many.
SANITIZED := $(addprefix tests/,logic/test_framing.py logic/test_socket_writer.py logic/test_executor.py \
	logic/test_payloads.py calls/test_resizing.py calls/test_calling.py calls/test_tensors.py calls/test_bursts.py \
	streams/test_actor_threads.py streams/test_streams.py)
test-asan: $(READY_TO_TEST)
	rm -rf build/asan && mkdir -p build/asan && cp -R cudarpc protos tests setup.py pyproject.toml README.md build/asan
	find build/asan -name '*.pxd' -delete  # remat's hot path reads no bytes from the network
	cd build/asan && CFLAGS='-fsanitize=address -O1' $(abspath $(BIN))/python setup.py --quiet build_ext --inplace --force
	cd build/asan && ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc PYTHONPATH=. \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		$(abspath $(BIN))/python -m pytest --capture=sys -k 'not grpc' $(SANITIZED)

test-cuda: emulator core
	$(CUDA_VENV)/bin/python -m tests.emulator $(PYTEST) $(or $(ARGS),tests/gpu tests/cuda)

test-newest: $(call stamp,NEWEST_VENV,.ready) core
	@$(NEWEST_VENV)/bin/python -c 'import torch; print("torch", torch.__version__)'
	$(NEWEST_VENV)/bin/python $(PYTEST) $(or $(ARGS),$(CROSS_SECTION))

test-trainers: $(READY_TO_TEST)
	$(INSTALL) --requirement tools/trainers.txt
	$(BIN)/python -m pytest tests/trainers $(ARGS)

# These three need root, and run their servers in namespaces that end with them.
CLUSTER_TESTS := $(BIN)/python -m tests.clusters $(ARGS)
apt_install = dpkg -s $1 >/dev/null 2>&1 || (apt-get update -qq && \
	DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends $1)

test-ssh: $(READY_TO_TEST)
	$(call apt_install,iproute2 nftables openssh-server)
	$(CLUSTER_TESTS) tests/clusters/test_ssh.py

test-slurm: $(READY_TO_TEST)
	$(call apt_install,iproute2 nftables munge slurmctld slurmd slurm-client)
	$(CLUSTER_TESTS) tests/clusters/test_slurm.py

KUBERNETES := build/kubernetes
test-kubernetes: $(READY_TO_TEST)
	$(call apt_install,iproute2 nftables)
	test -x $(KUBERNETES)/bin/kube-apiserver || micromamba create --yes --quiet --prefix $(abspath $(KUBERNETES)) \
		--channel conda-forge kubernetes-server kubernetes-client etcd
	PATH="$(abspath $(KUBERNETES))/bin:$$PATH" $(CLUSTER_TESTS) tests/clusters/test_kubernetes.py

# Installs nothing, since a machine with a GPU may have no network.
gpu-check:
	$(PYTHON) -m tools.gpu_check $(ARGS)

# These two compile on first use anyway, but then every worker of pytest waits for it.
simulator: $(READY_TO_TEST)
	$(BIN)/python -c 'import tests.simdev'

emulator: $(call stamp,CUDA_VENV,.ready)
	$(CUDA_VENV)/bin/python -m tests.emulator -c ''

lint: $(READY_TO_TEST)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/generate_protos.py --check

MONARCH := build/monarch
bench: $(READY_TO_TEST) $(MONARCH)/.ready emulator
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

$(VENV)/.ready: constraints.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11" or 0)'
	@echo "Installing into $(VENV). The first time, this takes a minute or more."
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	CUDARPC_SKIP_CORE=1 $(INSTALL) Cython setuptools --editable '.[examples]'
	@touch $@

$(VENV)/.ready-to-test: $(VENV)/.ready tools/development.txt tools/protoc.txt
	$(INSTALL) --requirement tools/development.txt
	$(INSTALL) --no-deps --requirement tools/protoc.txt
	@touch $@

$(MONARCH)/.ready: tools/monarch.txt | $(READY_TO_TEST)
	@echo "Installing Monarch into $(MONARCH), which takes 600 MB."
	rm -rf $(MONARCH)
	$(INSTALL) --no-warn-conflicts --target $(MONARCH) --requirement tools/monarch.txt
	@touch $@

# The .torch steps leave the checkout alone, so they can run beside the tests.
CUDA_INSTALL := $(CUDA_VENV)/bin/python $(PIP_INSTALL) --no-compile --constraint $(CUDA_VENV)/constraints.txt
$(CUDA_VENV)/.torch: constraints.txt tools/cuda.txt
	@echo "Installing torch's CUDA build into $(CUDA_VENV), which takes 6 GB."
	test -x $(CUDA_VENV)/bin/pip || $(PYTHON) -m venv $(CUDA_VENV)
	grep -v '^torch==' constraints.txt >$(CUDA_VENV)/constraints.txt
	$(CUDA_INSTALL) --requirement tools/cuda.txt
	@touch $@

$(CUDA_VENV)/.ready: $(CUDA_VENV)/.torch pyproject.toml
	CUDARPC_SKIP_CORE=1 $(CUDA_INSTALL) --editable '.[examples]'
	@touch $@

# Torch comes first and alone, so that no pin can hold it back.
UV_PIP = $(NEWEST_VENV)/bin/uv pip $1 --quiet --python $(NEWEST_VENV)
$(NEWEST_VENV)/.torch: constraints.txt
	@echo "Installing the newest torch into $(NEWEST_VENV), which takes 6 GB."
	test -x $(NEWEST_VENV)/bin/pip || $(PYTHON) -m venv $(NEWEST_VENV)
	$(NEWEST_VENV)/bin/python $(PIP_INSTALL) --constraint constraints.txt uv
	$(call UV_PIP,install) --upgrade torch
	grep -v '^torch==' constraints.txt >$(NEWEST_VENV)/constraints.txt
	$(call UV_PIP,freeze) | grep '^torch==' >>$(NEWEST_VENV)/constraints.txt
	@touch $@

$(NEWEST_VENV)/.ready: $(NEWEST_VENV)/.torch pyproject.toml tools/development.txt tools/protoc.txt
	CUDARPC_SKIP_CORE=1 $(call UV_PIP,install) --constraint $(NEWEST_VENV)/constraints.txt \
		--requirement tools/development.txt --editable '.[examples]'
	$(call UV_PIP,install) --constraint $(NEWEST_VENV)/constraints.txt --no-deps --requirement tools/protoc.txt
	@touch $@
