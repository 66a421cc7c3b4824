PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PARALLEL_PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal
# setuptools warns about any editable install that maps a folder, as this one does for configs/.
export PYTHONWARNINGS ?= ignore:Editable installation

.PHONY: run test test-slow test-platforms test-vllm sweep lint test-transformers-4

run: $(VENV)/.installed
	$(BIN)/qbackend run $(ARGS)

test: $(VENV)/.installed-dev
	$(PARALLEL_PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.installed-dev
	$(PARALLEL_PYTEST) -m slow $(ARGS)

# The CPU's tasks compiled for Arm and run under qemu, and its threads on LLVM's OpenMP runtime. It needs Debian.
PLATFORM_PACKAGES := qemu-user binutils-aarch64-linux-gnu libc6-arm64-cross libomp5
APT_GET := $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive apt-get -qq
test-platforms: $(VENV)/.installed-dev
	dpkg --status $(PLATFORM_PACKAGES) >/dev/null 2>&1 || { $(APT_GET) update && $(APT_GET) install --no-install-recommends $(PLATFORM_PACKAGES); }
	$(BIN)/pytest tests/test_cpu_threads.py
	$(PARALLEL_PYTEST) -p emulated_arm tests/arm tests/test_cpu_dense.py tests/test_cpu_threads.py::test_torchs_own_runtime -m "not slow" $(ARGS)

# Every text-generating class of transformers, at a tiny size.
sweep: $(VENV)/.installed-dev
	HF_HUB_OFFLINE=1 $(PARALLEL_PYTEST) -rsx tests/sweep $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy qbackend
	$(BIN)/lint-imports

# The oldest transformers that is supported, which is also the one that optimum-habana needs.
OLD := $(VENV)-transformers-4
OLD_PYTHON ?= $(shell python3.10 -c pass 2>/dev/null && echo python3.10 || echo $(PYTHON))
test-transformers-4: $(OLD)/.installed
	$(OLD)/bin/pytest $(addprefix tests/test_,$(addsuffix .py,models decoding fixed_shapes formats bad_input check model_check compat fallbacks families released shared_cache gguf))
	$(OLD)/bin/pytest tests/test_simulated_devices.py -k optimum

# vLLM's Python code on saved checkpoints. Its wheel comes without its dependencies, most of which are for GPUs.
VLLM := $(VENV)-vllm
test-vllm: $(VLLM)/.installed
	$(VLLM)/bin/pytest tests/in_vllm $(ARGS)

$(VLLM)/.installed: pyproject.toml constraints.txt tests/in_vllm/requirements.txt
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/pip install --quiet --upgrade pip
	$(VLLM)/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(VLLM)/bin/pip install --quiet --no-deps --requirement tests/in_vllm/requirements.txt
	touch $@

$(OLD)/.installed: pyproject.toml constraints.txt
	$(OLD_PYTHON) -m venv $(OLD)
	$(OLD)/bin/pip install --quiet --upgrade pip
	$(OLD)/bin/pip install --quiet --constraint constraints.txt --editable '.[optimum-habana]' pytest
	touch $@

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed $(wildcard plugins/*/pyproject.toml)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]' $(addprefix --editable ,$(dir $(wildcard plugins/*/pyproject.toml)))
	touch $@
