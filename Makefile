PYTHON ?= python3
# Set TORCH to choose a build, as in TORCH=torch==2.13.0.
TORCH ?= torch
BIN := .venv/bin

.PHONY: demo test bench

demo: .venv/installed
	$(BIN)/lm-datamodule train

test: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	PYTHONPATH=.venv/tokenizers-1 $(BIN)/pytest -q tests/encoding/test_tokenizer.py
	$(BIN)/pytest -q -n 2

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "$(TORCH)"
	$(BIN)/pip install -q -e .
	touch $@

# transformers needs tokenizers 0.23, so 1.x gets a folder of its own.
.venv/dev-installed: .venv/installed
	$(BIN)/pip install -q -e ".[dev]"
	$(BIN)/pip install -q --no-deps --upgrade --target .venv/tokenizers-1 "tokenizers>=1,<2"
	touch $@

# The peers have their own environment. litdata comes without its dependencies, of which torchvision is not needed.
.venv-bench/installed: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install -q "$(TORCH)"
	.venv-bench/bin/pip install -q -e ".[chat,s3]" grain trl "moto[server]" psutil obstore tifffile
	.venv-bench/bin/pip install -q --no-deps litdata
	touch $@
