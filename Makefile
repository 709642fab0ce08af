# Each target installs what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-full test-lowest lint docs bench bench-full

demo: .venv/.examples
	$(BIN)/python docs/examples/digits.py

test: lint docs
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --dist=loadgroup --quiet --disable-warnings

test-full: lint docs .venv/deepspeed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --dist=loadgroup --quiet -m "not huge"
	$(BIN)/pytest --quiet -m huge

# The tests, with every ">=" of pyproject.toml's dependencies read as "==". pip's resolver gets lost in that.
test-lowest:
	$(PYTHON) -m venv --upgrade-deps .venv-lowest
	sed -n '/^dependencies/,/^\[tool/p' pyproject.toml | grep -oE '[a-z0-9_-]+>=[0-9.]+' | sed 's/>=/==/' > .venv-lowest/lowest.txt
	.venv-lowest/bin/python -m pip install --quiet uv
	.venv-lowest/bin/uv pip install --quiet --python .venv-lowest --constraint .venv-lowest/lowest.txt --editable ".[test]"
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest --numprocesses=auto --dist=loadgroup --quiet $(ARGS)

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
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.interfaces
	$(BIN)/python -m benchmarks.features

# Older pips, such as 23.2, cannot resolve the CUDA packages that torch asks for.
$(BIN)/python:
	$(PYTHON) -m venv --upgrade-deps .venv

# It stays off the path of the other tests. The rest of what it needs comes with the dev extra.
.venv/deepspeed: | .venv/.dev
	DS_BUILD_OPS=0 $(BIN)/python -m pip install --quiet --no-deps --target $@ "deepspeed==0.20.*" einops hjson ninja py-cpuinfo

# The stem names an extra of the package.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
