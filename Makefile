# Each target makes .venv and installs what it needs there. PYTHON chooses the interpreter,
# and PINS the versions of libraries.
PYTHON ?= python3
# The formats that `make gpt2` shows beside float32 and bfloat16.
WEIGHTS ?= q8_0 q4_0
# The interpreters of test-versions, which has environments of its own.
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14
FREE_THREADED_PYTHON ?= python3.14t
VERSIONS := test-oldest test-newest test-free-threaded
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
# The tests start hundreds of interpreters, each of which compiles autocast unless it can cache.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --quiet --numprocesses=auto \
	--maxprocesses=4 --dist=worksteal
ON_REFERENCE := tests/values tests/variables tests/test_files.py tests/files tests/test_kernels.py \
	tests/gradients/test_tracer.py tests/layers/test_catalogue.py tests/nn tests/quantized \
	--ignore=tests/variables/test_interrupts.py
ON_EACH_SET := tests/values tests/nn tests/quantized
BUILD_INPUTS := pyproject.toml setup.py $(shell find autocast/_numerics/csrc -type f)

.PHONY: demo gpt2 lora dist lint docs bench bench-calibrate test test-peers test-keras test-large test-sanitized test-arm \
	test-installs test-upgrade test-sets test-mutants test-sweep test-llama-cpp test-versions $(VERSIONS)

demo: .venv/has-demo
	$(BIN)/python examples/digits.py

gpt2: .venv/has-gpt2
	$(BIN)/python -c 'import autocast; autocast.show_config()'
	$(BIN)/python examples/gpt2.py --weights $(WEIGHTS)

lora: .venv/has-gpt2
	$(BIN)/python examples/lora.py

test: .venv/has-test
	AUTOCAST_KERNELS= $(PYTEST)
	AUTOCAST_KERNELS=numpy $(PYTEST) $(ON_REFERENCE)
	AUTOCAST_KERNELS=portable $(PYTEST) $(ON_EACH_SET)

# The instruction sets that this CPU has, but does not choose.
test-sets: .venv/has-test
	for set in $$($(BIN)/python tests/other_sets.py); do \
		AUTOCAST_KERNELS=$$set $(PYTEST) $(ON_EACH_SET) tests/test_kernels.py \
			tests/test_fast_paths.py || exit; done

test-peers: .venv/has-test .venv/has-gpt2 .venv/has-lint
	$(PIP) torch==2.13.0 jax
	$(PYTEST) -m peers

# This needs llama.cpp's llama-quantize on the PATH.
test-llama-cpp: .venv/has-gguf .venv/has-gpt2
	$(PIP) llama-cpp-python
	$(BIN)/python -m benchmarks.gguf_files

test-keras: .venv/has-test .venv/has-test-keras
	$(BIN)/python -m pytest --quiet tests/keras/test_*.py

test-large: .venv/has-test
	$(BIN)/python -m pytest --quiet -m large

test-sanitized test-arm: test-%: .venv/has-test
	tests/other_build.sh $*

test-installs: .venv/has-release
	tests/release/installs.sh

test-upgrade: .venv/has-test
	$(PIP) torch==2.13.0 jax
	MPLBACKEND=agg $(BIN)/python tests/release/earlier_docs.py

# The wheel needs a C library as new as this machine's. cibuildwheel builds for older ones.
dist: .venv/has-release
	rm -rf dist
	$(BIN)/python -m build
	PATH=$(abspath $(BIN)):$$PATH auditwheel repair --wheel-dir dist dist/*.whl
	rm dist/*-linux_*.whl

test-versions: $(VERSIONS)

test-oldest:
	tests/other_versions.sh oldest $(OLDEST_PYTHON) numpy==2.0.0

test-newest:
	tests/other_versions.sh newest $(NEWEST_PYTHON) --pre numpy

# Some of the libraries that the tests import would turn the GIL back on. Unless pip is held to
# wheels, it builds safetensors with Rust when only a pre-release has one for this Python.
# Its allocator would reserve a gigabyte at start, in which a limit on address space has no effect.
test-free-threaded:
	PYTHON_GIL=0 MIMALLOC_ARENA_RESERVE=32M PIP_ONLY_BINARY=safetensors \
		tests/other_versions.sh free-threaded $(FREE_THREADED_PYTHON) numpy

test-mutants: .venv/has-test
	$(BIN)/python tests/release/mutants.py

test-sweep: .venv/has-test
	$(BIN)/python tests/exits/sweep.py

docs: .venv/has-docs
	$(BIN)/mkdocs build

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: .venv/has-gpt2 .venv/has-test
	$(PIP) torch==2.13.0 onnxruntime onnx
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.quantized
	$(BIN)/python -m benchmarks.finetuning
	$(BIN)/python -m benchmarks.distribution
	$(BIN)/python -m benchmarks.models

bench-calibrate: .venv/has-gpt2 .venv/has-test
	$(BIN)/python -m benchmarks.calibration llama.cpp
	$(BIN)/python -m benchmarks.calibration nearest

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Installs extras, joined by commas, and rebuilds the extension. The old one goes first, so that a
# failed build cannot leave it to be tested.
.venv/has-%: $(BUILD_INPUTS) | $(BIN)/python
	rm -f autocast/_numerics/_native.*so
	$(PIP) --editable '.[$*]' $(PINS)
	touch $$(echo .venv/has-$* | sed "s|,| .venv/has-|g")
