# make run     set up, build, and print a forecast served over gRPC
# make build   target/release/stepserve
# make test    every test
# make lint    rustfmt, clippy, ruff and mypy
# make bench   measure against the peers, and rewrite the tables in docs/performance.md
#
# PyTorch goes into .venv, unless you name one that you have:
#   make build PYTHON=/path/to/python     a Python that has PyTorch $(TORCH)
#   make build LIBTORCH=/path/to/libtorch

TORCH := 2.15.0
VENV := .venv
PY := $(VENV)/bin/python
PIP := $(PY) -m pip install --quiet --disable-pip-version-check
BINARY := target/release/stepserve

.PHONY: run build test lint bench libtorch
.DELETE_ON_ERROR:

run: build $(VENV)/.examples
	$(PY) examples/demo.py $(BINARY) models

build: libtorch
	cargo build --release --locked

# One profile throughout, so that tch's C++ is compiled once.
test: build $(VENV)/.tests
	cargo test --release --locked
	$(PY) -m pytest

lint: libtorch $(VENV)/.tests
	cargo fmt --check
	cargo clippy --release --locked --all-targets -- -D warnings
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy

bench: build $(VENV)/.tests
	$(PY) benches/steps.py
	$(PY) benches/text.py

# .cargo/config.toml points cargo at this link.
libtorch: $(if $(LIBTORCH),,$(if $(PYTHON),,$(VENV)/.torch))
	@found='$(abspath $(LIBTORCH))'; \
	[ -n "$$found" ] || found=$$($(or $(PYTHON),$(PY)) -c '$(FIND_TORCH)') || exit 1; \
	[ -f "$$found/lib/libtorch_cpu.so" ] || { echo "error: $$found has no lib/libtorch_cpu.so" >&2; exit 1; }; \
	mkdir -p target; \
	if [ "$$(readlink target/libtorch)" != "$$found" ]; then \
	  ln -sfn "$$found" target/libtorch; cargo clean --quiet --release -p torch-sys -p stepserve; \
	fi
unexport LIBTORCH

FIND_TORCH = import importlib.metadata as m, sys; \
	found = next(m.distributions(name="torch"), None); version = found.version if found else "none"; \
	version.split(".")[:2] == "$(TORCH)".split(".")[:2] or sys.exit(f"error: expected PyTorch $(TORCH) in {sys.executable}, found {version}"); \
	print(found.locate_file("torch"))

# With PYTHON named, the venv borrows its packages rather than installing PyTorch again.
$(VENV)/.torch:
	$(or $(PYTHON),python3) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("error: PyTorch $(TORCH) needs Python 3.11 or later")'
	$(or $(PYTHON),python3) -m venv $(VENV)
	$(if $(PYTHON),$(PYTHON) -c 'import site; print(*site.getsitepackages(), sep="\n")' \
	  > "$$($(PY) -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth")
	$(PIP) 'torch==$(TORCH)'
	@touch $@

$(VENV)/.examples: $(VENV)/.torch python/pyproject.toml examples/requirements.txt
	$(PIP) --editable python --requirement examples/requirements.txt
	@touch $@

$(VENV)/.tests: $(VENV)/.examples tests/requirements.txt
	$(PIP) --requirement tests/requirements.txt
	@touch $@
