# Every target sets up what it needs in $(VENV), from the pins in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# vLLM needs other versions than the payload. tests/engines looks for it here.
VLLM := .venv-vllm
# DeepSpeed and Ray, over the packages of $(VENV). Beside them, transformers would import DeepSpeed in every test.
LAUNCHERS := .venv-launchers
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# More workers than a small machine has cores, since many tests wait for Slurm. Each has its own sandbox.
WORKERS ?= 6
# A worker takes a file at a time, in the order of tests/support/schedule.py.
PYTEST := $(BIN)/pytest --numprocesses=$(WORKERS) --dist=loadfile --no-loadscope-reorder
# Every command of a test would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick format test lint test-slow test-runtimes test-slurm-releases constraints

demo: $(VENV)/.ptq
	$(BIN)/clusterq demo

quick: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pytest --quick --quiet --numprocesses=3 --dist=worksteal

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

# pip and mypy each use one core, so vLLM is installed beside them.
test: | $(BIN)/python
	$(MAKE) --no-print-directory --jobs=2 lint $(VLLM)/.installed
	$(PYTEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: $(VENV)/.dev $(VLLM)/.installed $(LAUNCHERS)/.installed
	$(PYTEST) -m slow

test-runtimes: $(VENV)/.dev
	$(BIN)/pytest -m runtimes

test-slurm-releases: $(VENV)/.dev
	tests/on_debian_release.sh $(VENV) bookworm trixie testing

constraints: $(VENV)/.dev
	sed -i '2,$$d' constraints.txt
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' >> constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "clusterq needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.ptq: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing clusterq, PyTorch and ModelOpt into $(VENV)"
	$(INSTALL) --editable '.[ptq]'
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing clusterq, PyTorch, ModelOpt and the test tools into $(VENV)"
	$(INSTALL) --editable '.[ptq,dev]'
	@touch $(VENV)/.ptq $@

# The wheel is built for CUDA. Without its dependencies, its loader runs on any build of torch.
$(VLLM)/.installed: tests/engines/requirements.txt | $(BIN)/python
	@echo "Installing vLLM into $(VLLM)"
	$(PYTHON) -m venv --clear $(VLLM)
	$(VLLM)/bin/python -m pip install --quiet --no-compile --constraint $< torch
	$(VLLM)/bin/python -m pip install --quiet --no-compile --no-deps --requirement $<
	@touch $@

$(LAUNCHERS)/.installed: tests/launch/requirements.txt $(VENV)/.dev
	@echo "Installing DeepSpeed and Ray into $(LAUNCHERS)"
	$(BIN)/python -m venv --clear --without-pip $(LAUNCHERS)
	$(BIN)/python -c 'import site; print(site.getsitepackages()[0])' \
		> "$$($(LAUNCHERS)/bin/python -c 'import site; print(site.getsitepackages()[0])')/dev.pth"
	DS_BUILD_OPS=0 $(LAUNCHERS)/bin/python -m pip install --quiet --constraint constraints.txt --requirement $<
	@touch $@
