# Each target installs what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs bench bench-full

demo: .venv/.examples
	$(BIN)/python docs/examples/digits.py

test: lint docs
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --dist=loadgroup --quiet

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: .venv/.dev
	$(BIN)/mkdocs build --strict --quiet

bench bench-full: .venv/.dev
	mkdir -p results
	$(BIN)/pytest benchmarks -m "$(if $(filter bench,$@),not full)" -rN --quiet --benchmark-quiet --benchmark-json=results/speed.json $(ARGS)
	$(BIN)/python -m benchmarks.report results/speed.json

# Older pips, such as 23.2, cannot resolve the CUDA packages that torch asks for.
$(BIN)/python:
	$(PYTHON) -m venv --upgrade-deps .venv

# The stem names an extra of the package.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
