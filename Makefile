PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := CUDA_VISIBLE_DEVICES= $(BIN)/python train_gpt.py --config configs/gpt_tiny.yaml --nproc 2

.PHONY: install demo test lint

install: $(VENV)/installed

# torch goes first, so that a CUDA build brings the Triton that it was built for.
$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/python -c "import triton" 2>/dev/null || $(BIN)/pip install --quiet "triton==3.6.0; sys_platform == 'linux'"
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	rm -rf runs/demo
	$(DEMO) output_dir=runs/demo optimizer.decay_steps=300 train.steps=200
	$(DEMO) output_dir=runs/demo optimizer.decay_steps=300 parallel.tp=2
	$(BIN)/mpcore generate runs/demo --prompt "def "

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
