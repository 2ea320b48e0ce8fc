PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test install

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/draftsmith run target.name=HuggingFaceTB/SmolLM2-135M-Instruct output_dir=runs/demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses 2 --dist loadfile
