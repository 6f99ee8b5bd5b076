PYTHON ?= python3
VENV ?= .venv
# The version that the project is developed against; the package itself takes 2.11 and later.
TORCH ?= torch==2.13.0
# Installed without their dependencies, which would replace torch.
PEERS := revlib==1.7.2 revtorch==0.2.4 memcnn==1.5.2 torchdeq==0.1.0
PART ?= reversible

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
SANITIZED := build/sanitize

.PHONY: run test lint bench sanitize clean

run: $(INSTALLED)
	$(BIN)/tapeless train $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror csrc/*

bench: $(INSTALLED)
	$(BIN)/tapeless bench $(PART) $(ARGS)

# Python is not built with the sanitizer, so its runtime must be loaded first; and C++'s with it,
# or the first exception aborts. Python's own leaks would hide everything else.
sanitize:
	CMAKE_ARGS=-DTAPELESS_SANITIZE=ON SKBUILD_INSTALL_STRIP=false \
	  $(MAKE) VENV=$(SANITIZED) $(SANITIZED)/.installed
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 $(SANITIZED)/bin/pytest --capture=sys -k "not reference" \
	  tests/ops/butterfly/test_properties.py tests/ops/butterfly/test_bad_input.py \
	  tests/ops/fold/test_properties.py tests/ops/fold/test_bad_input.py \
	  tests/ops/fold/test_values.py::test_a_chain_of_many_segments \
	  tests/ops/tdp/test_properties.py tests/ops/tdp/test_bad_input.py \
	  tests/ops/test_stream.py tests/ops/test_fingerprint.py \
	  tests/equilibrium/test_solvers.py $(ARGS)

clean:
	rm -rf $(VENV) build dist

$(INSTALLED): pyproject.toml CMakeLists.txt $(wildcard csrc/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tapeless needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	$(BIN)/python -m pip install --quiet --no-deps $(PEERS)
	touch $@
