# make run        serve the default model; ARGS are passed on, as in ARGS="--port 9000"
# make test       lint, types, import rules and tests; WORKERS=8 suits a larger machine
# make test-long  the tests that are too slow for that
# make simulate   the fault simulator, for as long as asked: ARGS="--seconds 3600"
# make gpu-check  the Triton kernels' tests and benchmarks; needs only torch, Triton, NumPy, setuptools and pytest
# make docs       write docs/reference.md from the code
# make install    only create .venv, with extras and test tools

# On Linux, PyPI's torch is a CUDA build of several GB. For the small CPU build:
#   make run TORCH_INDEX=https://download.pytorch.org/whl/cpu
TORCH_INDEX ?=

CANDIDATES := python3 python3.14 python3.13 python3.12 python3.11 python
NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
PYTHON ?= $(shell for p in $(CANDIDATES); do $$p $(NEW_ENOUGH) 2>/dev/null && echo $$p && break; done)

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard kernels/cpu/*.[ch])

.PHONY: run test test-long simulate gpu-check docs lint install

run: .venv/runtime.stamp
	@exec $(BIN)/tenure serve --quickstart $(ARGS)

# Tests spend a quarter of their time waiting, so three workers keep two cores busy.
WORKERS ?= 3
# Each worker and each command that a test starts would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

test: lint
	$(BIN)/pytest -n $(WORKERS) --dist worksteal $(ARGS)

test-long: install
	$(BIN)/pytest -m long -n $(WORKERS) --dist loadgroup --timeout 1800 $(ARGS)

simulate: install
	$(BIN)/python -m tests.simulation $(ARGS)

GPU_PYTHON = PYTHONPATH=src $(or $(wildcard $(BIN)/python),$(PYTHON)) -P
gpu-check:
	-$(GPU_PYTHON) setup.py --quiet build_ext --inplace
	$(GPU_PYTHON) -m pytest -c tests/gpu/pytest.ini tests/gpu $(ARGS)
	$(GPU_PYTHON) -m tenure.ops.bench.gpu

docs: install
	$(BIN)/python -m tests.docs

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

install: .venv/full.stamp

$(BIN)/pip:
	@$(or $(PYTHON),false) $(NEW_ENOUGH) || { \
	  echo "Tenure needs Python 3.11 or later. Get it from your package manager (apt install python3-venv,"; \
	  echo "brew install python) or https://www.python.org/downloads/, or name it: make PYTHON=/path/to/python"; \
	  exit 1; }
	$(PYTHON) -m venv .venv

.venv/runtime.stamp: $(BUILD_INPUTS) | $(BIN)/pip
	$(if $(TORCH_INDEX),$(PIP) --index-url $(TORCH_INDEX) torch)
	$(PIP) --editable .
	@touch $@

.venv/full.stamp: $(BUILD_INPUTS) | $(BIN)/pip
	$(if $(TORCH_INDEX),$(PIP) --index-url $(TORCH_INDEX) torch)
	$(PIP) --editable '.[cluster,test]'
	@touch $@ .venv/runtime.stamp
