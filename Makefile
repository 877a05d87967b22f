# `make quickstart` and `make test` create .venv when it is missing. Settings:
#   RECIPE=file   the recipe of a stage's target
#   ARGS='...'    more arguments for driftline or pytest, such as --set weigh.beta=0.2
#   GPU=1 or 0    install the vLLM set or not; by default, wherever there is an NVIDIA GPU

PYTHON ?= python3
VENV ?= .venv
VLLM_VENV ?= .venv-vllm
OPENENV_VENV := .venv-openenv
SHIPPED := pipeline/driftline/recipes
RECIPE ?= $(SHIPPED)/quickstart.yaml
HAS_GPU := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),1,0)
GPU ?= $(HAS_GPU)

ifeq ($(GPU),1)
CONSTRAINTS := constraints-gpu.txt
EXTRAS := dev,vllm
else
CONSTRAINTS := constraints.txt
EXTRAS := dev
endif

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed-$(basename $(CONSTRAINTS))
# The adapters' libraries are for tests alone, and are pinned only beside the default constraints.
TESTABLE := $(if $(filter 1,$(GPU)),$(INSTALLED),$(VENV)/.adapters)
VLLM_BIN := $(if $(filter 1,$(GPU)),$(BIN),$(VLLM_VENV)/bin)
VLLM_INSTALLED := $(if $(filter 1,$(GPU)),$(INSTALLED),$(VLLM_VENV)/.installed)
# The GPU checks install nothing, so that they run on a machine without a network.
BARE_PYTHON = PYTHONPATH=pipeline$${PYTHONPATH:+:$$PYTHONPATH} \
	$(or $(wildcard $(BIN)/python),$(PYTHON))
REQUIRE_GPU = $(BARE_PYTHON) -c \
	'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no GPU.")'
RUN = $(BIN)/driftline run "$(RECIPE)" $(ARGS)

.PHONY: quickstart calculator guess install run check estimate status compare sweep retrain rollback
.PHONY: lint test test-quick test-slow test-vllm test-gpu check-constraints

quickstart calculator guess: $(INSTALLED)
	@$(BIN)/driftline run $(SHIPPED)/$@.yaml $(ARGS)

include stages/*.mk benchmarks/benchmarks.mk

run check estimate status compare sweep retrain rollback: $(INSTALLED)
	@$(BIN)/driftline $@ "$(RECIPE)" $(ARGS)

install: $(INSTALLED)

# On Linux, torch's usual build brings 3 GB of CUDA libraries. Its CPU build comes from pip where
# that is set up to find one, and else from PyTorch's own index, which uv knows.
TORCH = $(shell grep '^torch==' constraints.txt)
ifeq ($(shell uname -s) $(HAS_GPU) $(GPU),Linux 0 0)
INSTALL_CPU_TORCH = $(BIN)/pip install --no-deps '$(TORCH)+cpu' >/dev/null 2>&1 \
	|| { $(BIN)/pip install -c constraints.txt uv \
	&& $(BIN)/uv pip install --python $(BIN)/python --no-deps --torch-backend cpu '$(TORCH)'; } >&2 \
	|| echo "torch's CPU build is out of reach, so its usual one is installed." >&2
else
INSTALL_CPU_TORCH = true
endif

# The pip that comes with Python 3.11 is much slower to resolve than today's.
NEW_VENV = $(PYTHON) -m venv --upgrade-deps

# pip writes to standard error here, so that standard output holds only a target's results.
$(INSTALLED): pyproject.toml $(CONSTRAINTS)
	@test -x $(BIN)/pip || $(NEW_VENV) $(VENV) >&2
	@$(INSTALL_CPU_TORCH)
	@$(BIN)/pip install -c $(CONSTRAINTS) -e '.[$(EXTRAS)]' >&2
	@rm -f $(VENV)/.installed-* && touch $@

$(VENV)/.adapters: $(INSTALLED)
	@$(BIN)/pip install -c $(CONSTRAINTS) -e '.[adapters]' >&2
	@touch $@

lint: $(TESTABLE)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: $(TESTABLE)
	$(BIN)/pytest $(ARGS)

# For the edit loop: the tests that train no model, and start no sandbox or worker.
QUICK_TESTS := tests/derive tests/recipe tests/methods/test_losses.py tests/rollouts/test_dialogue.py \
	tests/sources/test_files.py tests/sources/test_tasks.py tests/stages/test_stage_table.py \
	tests/test_reference_vectors.py

test-quick: $(INSTALLED)
	$(BIN)/pytest $(QUICK_TESTS) $(ARGS)

test-slow: $(TESTABLE) $(OPENENV_VENV)/.installed
	$(BIN)/pytest -m slow $(ARGS)

test-vllm: $(VLLM_INSTALLED)
	$(VLLM_BIN)/pytest -m vllm tests/vllm_engines $(ARGS)

test-gpu:
	@$(REQUIRE_GPU)
	$(BARE_PYTHON) -m pytest --confcutdir tests/gpu tests/gpu $(ARGS)
	@if $(BARE_PYTHON) -c 'import vllm' 2>/dev/null; \
	then $(BARE_PYTHON) -m pytest -m vllm tests/vllm_engines $(ARGS); \
	else echo "vLLM is not installed, so its tests were left out." >&2; fi

# The CPU build of vLLM needs an older transformers, so it gets an environment of its own. The
# media libraries that it pulls in are built for CUDA and fail to import beside a CPU torch.
$(VLLM_VENV)/.installed: pyproject.toml tests/vllm_engines/requirements.txt
	test -x $(VLLM_VENV)/bin/pip || $(NEW_VENV) $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install -r tests/vllm_engines/requirements.txt -e .
	$(VLLM_VENV)/bin/pip uninstall -y torchvision torchaudio torchcodec
	touch $@

# OpenEnv's server needs version 1 of mcp, so it too gets an environment of its own.
$(OPENENV_VENV)/.installed: | $(TESTABLE)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(OPENENV_VENV)
	$(BIN)/uv pip install --quiet --native-tls --python $(OPENENV_VENV)/bin/python openenv==0.10.0
	touch $@

PYTHONS := 3.11 3.12 3.13
RESOLVE = $(BIN)/uv pip compile pyproject.toml --quiet --native-tls --no-header --no-annotate \
	--python-platform x86_64-manylinux_2_35 --extra dev --extra qlora

check-constraints: $(INSTALLED)
	@set -e; for python in $(PYTHONS); do \
		$(RESOLVE) --python-version $$python --extra adapters -c constraints.txt >/dev/null; \
		$(RESOLVE) --python-version $$python --extra vllm -c constraints-gpu.txt >/dev/null; \
		echo "Both sets of constraints resolve on Python $$python."; \
	done
