BIN := .venv/bin
# A PYTHON that is given wins over .venv.
CHECK_PYTHON := $(or $(PYTHON),$(wildcard $(BIN)/python),python3)
PYTHON ?= python3

# The tests start the command many times, and each start would compile its source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-cluster lint gpu-check gpu-bundle

demo: .venv/installed
	$(BIN)/quartz demo

test: .venv/installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# Real Ray, torchrun, Slurm and S3 on several hosts. See docs/cluster.md for what it needs.
test-cluster: .venv/installed
	$(BIN)/pytest tests/cluster

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# It installs nothing from the network, so it takes the Python that is there. See docs/gpu.md.
gpu-check:
	$(CHECK_PYTHON) benchmarks/gpu_check.py $(ARGS)

gpu-bundle: .venv/installed
	$(BIN)/python benchmarks/gpu_bundle.py $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
