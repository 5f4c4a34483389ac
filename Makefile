PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/installed-examples
	$(BIN)/python examples/flights_lake.py demo/flights
	$(BIN)/dask-reduce run demo/flights --target late --rows 100000 \
		--exclude 'arr_*' --exclude 'dep_*' --exclude air_time --output demo/out --overwrite

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n 2

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-bench
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/dependencies.py

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
