# Each target does its own set-up, and needs no GPU, nvcc or root.
#
#   make TORCH=2.10.0   another torch, remembered from then on (chosen unasked on V100s)
#   make PYTHON=...     an existing environment instead of .venv, offline
#   make JOBS=8 test    test files at a time (default: 2)

RUN := $(or $(PYTHON),.venv/bin/python)
SCRIPTS = $(if $(PYTHON),$(shell "$(PYTHON)" -c "import sysconfig; print(sysconfig.get_path('scripts'))"),.venv/bin)
JOBS ?= 2
PYTEST = OMP_NUM_THREADS=1 "$(RUN)" -m pytest --numprocesses $(JOBS) --dist loadfile

.PHONY: install demo test test-slow test-long test-all test-cluster test-vllm lint gpu-check kernel-report

install:
	@PYTHON="$(PYTHON)" TORCH="$(TORCH)" bash scripts/install.sh

demo: install
	"$(SCRIPTS)/sagpt" demo

test: install
	$(PYTEST) -m "not slow and not long and not cluster"

test-slow: install
	$(PYTEST) -m "slow and not cluster"

test-long: install
	$(PYTEST) -m long

test-all: install
	$(PYTEST) -m "not cluster"

test-cluster: install
	"$(RUN)" -m pytest -m cluster tests/cluster

test-vllm: install
	@bash scripts/install.sh vllm
	"$(RUN)" -m pytest -c pyproject.toml vllm_plugin/tests

gpu-check: install
	"$(RUN)" scripts/gpu_check.py

kernel-report: install
	"$(RUN)" scripts/kernel_report.py

lint: install
	"$(RUN)" -m ruff check .
	"$(RUN)" -m ruff format --check .
	"$(SCRIPTS)/lint-imports" --no-cache
	@# mypy has to be shown that patches/ is megatron_ext.patches, or it checks no call of a patch.
	@mkdir -p .tools/mypy/megatron_ext && ln -sfn ../../../patches .tools/mypy/megatron_ext/patches
	MYPYPATH=.tools/mypy "$(RUN)" -m mypy megatron_ext patches examples scripts setup.py vllm_plugin/*.py
