# Each target installs what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin
UV := .venv/uv/bin/uv
PYTEST_OPTIONS := --numprocesses=auto --dist=loadgroup --quiet --disable-warnings

.PHONY: demo test test-full test-lowest test-newest check-aarch64 lint docs bench bench-full

demo: .venv/.examples
	$(BIN)/python docs/examples/digits.py

test: lint docs
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_OPTIONS)

test-full: lint docs .venv/deepspeed
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_OPTIONS) -m "not huge"
	$(BIN)/pytest --quiet -m huge

# The tests, with every ">=" of pyproject.toml's dependencies read as "==". pip's resolver gets lost in that.
test-lowest: $(UV)
	$(UV) venv --quiet --seed --allow-existing --python $(BIN)/python .venv-lowest
	sed -n '/^dependencies/,/^\[tool/p' pyproject.toml | grep -oE '[a-z0-9_-]+>=[0-9.]+' | sed 's/>=/==/' > .venv-lowest/lowest.txt
	$(UV) pip install --quiet --python .venv-lowest --constraint .venv-lowest/lowest.txt --editable ".[test]"
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest $(PYTEST_OPTIONS) $(ARGS)

# The tests, on the newest release of each dependency. uv takes Python 3.14 from the PATH, or downloads it.
# torch is pinned first, or it would be held back for the sake of a newer CUDA toolkit.
test-newest: $(UV)
	$(UV) venv --quiet --seed --allow-existing --python 3.14 .venv-newest
	echo torch | $(UV) pip compile --quiet --python .venv-newest --no-deps - > .venv-newest/torch.txt
	$(UV) pip install --quiet --python .venv-newest --upgrade --constraint .venv-newest/torch.txt --editable ".[test]"
	OMP_NUM_THREADS=1 .venv-newest/bin/pytest $(PYTEST_OPTIONS) $(ARGS)

# The self-check on an emulated Arm server processor. It needs Debian's packages qemu-user and mmdebstrap.
check-aarch64: $(UV) .venv-aarch64/usr/bin/python3
	$(UV) pip install --quiet --python $(BIN)/python --python-version 3.11 --python-platform aarch64-manylinux_2_28 \
		--target .venv-aarch64/packages --reinstall-package trackopt .
	cd .venv-aarch64/packages && qemu-aarch64 -cpu neoverse-n1 -L .. ../usr/bin/python3 -m trackopt check $(ARGS)

.venv-aarch64/usr/bin/python3:
	mmdebstrap --quiet --variant=extract --architectures=arm64 --skip=check/qemu --include=python3,libstdc++6 bookworm .venv-aarch64

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: .venv/.dev
	$(BIN)/zensical build --strict --clean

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

$(UV): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target .venv/uv uv

# It stays off the path of the other tests. The rest of what it needs comes with the dev extra.
.venv/deepspeed: | .venv/.dev
	DS_BUILD_OPS=0 $(BIN)/python -m pip install --quiet --no-deps --target $@ "deepspeed==0.20.*" einops hjson ninja py-cpuinfo

# The stem names an extra of the package.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
