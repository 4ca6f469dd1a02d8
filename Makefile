PYTHON ?= python3
# Set TORCH to choose a build, as in TORCH=torch==2.13.0.
TORCH ?= torch
# Set PINS to install other releases than those of constraints.txt.
PINS ?= constraints.txt
VENV ?= .venv
BIN := $(VENV)/bin

# Makes an environment with that torch, and notes its release so that nothing installed later can replace it.
define with_torch
	$(PYTHON) -m venv $(1)
	$(1)/bin/pip install -q -c $(PINS) "$(TORCH)"
	$(1)/bin/pip list --format=freeze | grep '^torch==' > $(1)/torch.txt
endef
install = $(1)/bin/pip install -q -c $(PINS) -c $(1)/torch.txt

# Torch is left to TORCH, and so are the packages that each of its builds has its own bounds for.
COMPILE = .venv-lock/bin/uv pip compile -q pyproject.toml --python-version 3.11 --excludes .venv-lock/torch.txt \
	$(addprefix --no-emit-package=,setuptools sympy mpmath networkx) --no-header --no-annotate

.PHONY: demo test test-floors lock bench

demo: $(VENV)/installed
	$(BIN)/lm-datamodule train

test: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	PYTHONPATH=$(VENV)/tokenizers-1 $(BIN)/pytest -q tests/encoding/test_tokenizer.py
	$(BIN)/pytest -q -n 2

# The tests on the oldest releases that pyproject.toml allows users.
test-floors: .venv-lock/torch.txt
	$(COMPILE) --extra chat --extra transformers --extra s3 --extra ray --resolution lowest-direct > .venv-lock/oldest.txt
	$(COMPILE) --extra dev -c .venv-lock/oldest.txt > .venv-lock/floors.txt
	$(MAKE) .venv-floors/dev-installed VENV=.venv-floors PINS=.venv-lock/floors.txt
	.venv-floors/bin/pytest -q -n 2

lock: .venv-lock/torch.txt
	$(COMPILE) --extra dev --universal > .venv-lock/newest.txt
	echo '# The releases that the make targets install. `make lock` renews them.' | cat - .venv-lock/newest.txt > constraints.txt

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

$(VENV)/installed: pyproject.toml $(PINS)
	$(call with_torch,$(VENV))
	$(call install,$(VENV)) -e .
	touch $@

# transformers needs tokenizers 0.23, so 1.x gets a folder of its own.
$(VENV)/dev-installed: $(VENV)/installed
	$(call install,$(VENV)) -e ".[dev]"
	$(BIN)/pip install -q --no-deps --upgrade --target $(VENV)/tokenizers-1 "tokenizers==1.0.1"
	touch $@

# The peers have their own environment. litdata comes without its dependencies, of which torchvision is not needed.
.venv-bench/installed: pyproject.toml $(PINS)
	$(call with_torch,.venv-bench)
	$(call install,.venv-bench) -e ".[chat,s3]" grain trl boto3 psutil polars tifffile
	.venv-bench/bin/pip install -q --no-deps litdata
	touch $@

.venv-lock/torch.txt:
	$(PYTHON) -m venv .venv-lock
	.venv-lock/bin/pip install -q "uv>=0.10"
	echo torch > $@
