# make run           set up, build, and print a forecast served over gRPC
# make build         target/release/stepserve
# make test          every test, on a build with debug assertions and overflow checks
# make lint          rustfmt, clippy, ruff and mypy
# make bench         measure against the peers, and rewrite their tables in docs/
# make simulate      the simulations with fresh seeds; repeat a run with STEPSERVE_SIMULATION_SEED=N
# make soak          those, then 30 minutes of overload and faults, which rewrites the table in docs/testing.md, then crashes
# make fuzz          ten minutes of libFuzzer on each parser; choose with TARGETS=npy and FUZZ_SECONDS=60
# make memcheck      the native code's tests and a server under valgrind
# make wheel         two wheels in target/dist: the server, and the Python package
# make dist          a relocatable archive in target/dist; add DEVICE=cuda for the CUDA libraries
# make test-gpu      one file in target/dist that tests the server on a CUDA host, run here first
# make test-examples models from silero-vad, neuraloperator, PyTorch Geometric and diffusers, against their libraries
# make test-langchain LangChain's standard tests of a chat model, through the OpenAI routes
# make test-install  cargo install, pip install and the oldest PyTorch, which are too slow for `make test`
#
# PyTorch goes into .venv, unless you name one that you have:
#   make build PYTHON=/path/to/python
#   make build LIBTORCH=/path/to/libtorch
# For a release other than the default, add TORCH=2.11.

TORCH := 2.15.0
DEVICE := cpu

# Each PyTorch release needs its own release of tch. An empty entry is the one in Cargo.toml.
TCH_2.11 := 0.24.0
TCH_2.15 :=
RELEASE := $(word 1,$(subst ., ,$(TORCH))).$(word 2,$(subst ., ,$(TORCH)))
RELEASES := $(sort $(patsubst TCH_%,%,$(filter TCH_2.%,$(.VARIABLES))))
$(if $(filter $(RELEASE),$(RELEASES)),,$(error expected TORCH to be one of $(RELEASES), got $(TORCH)))
TCH := $(TCH_$(RELEASE))

# A lock file can hold only one tch, so another release gets a manifest, link and venv in a folder of its own.
OTHER := $(if $(TCH),target/torch-$(RELEASE)/)
MANIFEST := $(OTHER)Cargo.toml
LINK := $(or $(OTHER),target/)libtorch
VENV := $(OTHER).venv
CARGO := $(if $(OTHER),LIBTORCH='$(CURDIR)/$(LINK)' CARGO_BUILD_TARGET_DIR=target )cargo
CARGO_FLAGS := --release --locked$(if $(OTHER), --manifest-path $(MANIFEST))
CHECKED_FLAGS := $(CARGO_FLAGS) --config .cargo/checked.toml
# The unit tests run for less time than it takes to optimise them.
UNIT_FLAGS := $(CHECKED_FLAGS) --config profile.release.package.stepserve.opt-level=0

PY := $(VENV)/bin/python
PIP := $(PY) -m pip install --quiet --disable-pip-version-check
BINARY := target/release/stepserve

.PHONY: run build build-checked test lint lint-rust lint-python bench simulate soak fuzz memcheck wheel dist
.PHONY: test-rust test-gpu test-examples test-langchain test-install libtorch
.DELETE_ON_ERROR:

# These test the binary that users get, where the harness would take the checked one.
memcheck test-examples test-langchain test-install: export STEPSERVE_BINARY ?= $(CURDIR)/$(BINARY)

run: build $(VENV)/.examples
	$(PY) examples/demo.py $(BINARY) models

build: libtorch
	$(CARGO) build $(CARGO_FLAGS)

build-checked: libtorch
	$(CARGO) build $(CHECKED_FLAGS)

test: test-rust $(VENV)/.tests
	$(PY) -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-rust: build-checked
	$(CARGO) test $(UNIT_FLAGS) --lib
	$(CARGO) test $(CHECKED_FLAGS) --test '*'
	$(CARGO) test $(CHECKED_FLAGS) --doc

lint: lint-rust lint-python

lint-rust: libtorch
	cargo fmt --check
	$(CARGO) clippy $(CHECKED_FLAGS) --all-targets -- -D warnings

lint-python: $(VENV)/.tests
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy

bench: build $(VENV)/.tests
	@status=0; for bench in steps rollouts map state shared_memory text quantized speculation chat replay memory scaling; do $(PY) benches/$$bench.py || status=1; done; exit $$status

# Make prints the command, and with it the seed.
STEPSERVE_SIMULATION_SEED ?= $(shell shuf -i 0-4294967295 -n 1)
simulate: libtorch
	STEPSERVE_SIMULATION_SEED=$(STEPSERVE_SIMULATION_SEED) $(CARGO) test $(CHECKED_FLAGS) --lib simulation

soak: simulate build $(VENV)/.tests
	$(PY) tests/soak/main.py
	$(PY) tests/soak/durability.py

# Stable Rust has no sanitizers, and the parsers are safe Rust. Our lock file keeps the versions that are tested.
TARGETS := $(basename $(notdir $(wildcard fuzz/targets/*.rs)))
FUZZ_SECONDS := 600
fuzz: libtorch
	cargo fuzz --version || cargo install --locked cargo-fuzz
	cp Cargo.lock fuzz/
	for target in $(TARGETS); do \
	  mkdir -p target/fuzz/corpus/$$target && \
	  LD_LIBRARY_PATH='$(CURDIR)/$(LINK)/lib' cargo fuzz run --dev --sanitizer none --target-dir target/fuzz \
	    $$target target/fuzz/corpus/$$target -- -dict=fuzz/dictionaries/$$target.dict -max_len=4096 -timeout=10 \
	    -rss_limit_mb=2048 -max_total_time=$(FUZZ_SECONDS) -print_final_stats=1 || exit 1; \
	done

# Cargo hands the tests' executable to the script.
memcheck: build $(VENV)/.tests
	$(CARGO) test $(CARGO_FLAGS) --lib --config "target.'cfg(all())'.runner = ['$(abspath $(PY))', 'tests/memcheck.py']"

# It needs a Python with pip. With LIBTORCH named, there may be no venv.
wheel: build
	$(or $(PYTHON),$(if $(LIBTORCH),python3,$(PY))) packaging/wheels.py $(BINARY) target/dist --manifest $(MANIFEST)

dist: build
	python3 packaging/dist.py $(BINARY) target/dist --device $(DEVICE) --manifest $(MANIFEST)

test-gpu: build $(if $(PYTHON),,$(VENV)/.torch)
	bundle=$$(python3 packaging/bundle.py $(BINARY) target/dist) && $(or $(PYTHON),$(PY)) "$$bundle" && \
	  echo "Copy $$bundle to the CUDA host, and run it there with python."

# Their packages go into a venv of their own, which borrows the rest, so that they change nothing for `make test`.
LIBRARIES := $(or $(OTHER),target/)libraries
test-examples: build $(LIBRARIES)/.installed
	$(LIBRARIES)/bin/python -m pytest tests/python/slow_libraries.py

# The model is fetched first, since the tests may connect only to this machine.
LANGCHAIN := $(or $(OTHER),target/)langchain
test-langchain: build $(LANGCHAIN)/.installed
	$(PY) -c 'import huggingface_hub as hub; hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])'
	$(LANGCHAIN)/bin/python -m pytest tests/langchain_suite/slow_chat_model.py --asyncio-mode auto --allow-hosts 127.0.0.1

$(LIBRARIES)/.installed: examples/libraries/requirements.txt
$(LANGCHAIN)/.installed: tests/langchain_suite/requirements.txt
$(LIBRARIES)/.installed $(LANGCHAIN)/.installed: $(VENV)/.tests
	$(PY) -m venv $(@D)
	$(PY) -c 'import sys; print(*filter(None, sys.path), sep="\n")' \
	  > "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check -r $(filter %.txt,$^)
	@touch $@

# The oldest PyTorch goes ahead of the venv's own for the tests that depend most on the release.
OLDEST := $(firstword $(RELEASES))
test-install: build $(VENV)/.tests
	$(PY) -m pytest tests/packages/slow_install.py
	$(MAKE) test-gpu TORCH=$(OLDEST) PYTHON= LIBTORCH=
	PYTHONPATH=$$(realpath target/torch-$(OLDEST)/libtorch/..) $(PY) -m pytest tests/python/test_export*.py \
	  tests/server/test_program_formats.py tests/server/test_broken_programs.py tests/cuda
	PYTHONPATH=$$(realpath target/torch-$(OLDEST)/libtorch/..) $(PY) -m pytest tests/packages/test_bundle.py -k fake
	$(MAKE) build

# .cargo/config.toml points cargo at this link. Cargo cannot see that a link has changed, hence the clean.
libtorch: $(MANIFEST) $(if $(LIBTORCH),,$(if $(PYTHON),,$(VENV)/.torch))
	@found=$$(packaging/find-libtorch.sh $(RELEASE) '$(or $(PYTHON),$(PY))' '$(LIBTORCH)') || exit 1; \
	before=$$(readlink $(LINK)); \
	mkdir -p target; ln -sfn "$$found" $(LINK); \
	[ "$${before:-$$found}" = "$$found" ] || $(CARGO) clean --quiet $(CARGO_FLAGS) -p torch-sys -p stepserve
unexport LIBTORCH

# Starting from our lock file keeps every other crate at the version that is tested.
target/torch-%/Cargo.toml: Cargo.toml Cargo.lock Makefile
	mkdir -p $(@D)
	ln -sf $(addprefix ../../,README.md benches build.rs fuzz proto src tests) $(@D)
	sed -E 's/^(tch|torch-sys) = .*/\1 = "=$(TCH)"/' Cargo.toml > $@
	cp Cargo.lock $(@D)
	cargo update --quiet --workspace --manifest-path $@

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
