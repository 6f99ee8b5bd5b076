PYTHON ?= python3
VENV ?= .venv
# The version that the project is developed against; the package itself takes 2.11 and later.
TORCH ?= torch==2.13.0
# Installed without their dependencies, which would replace torch.
PEERS := revlib==1.7.2 revtorch==0.2.4 memcnn==1.5.2

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: run test lint bench clean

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
	$(BIN)/tapeless bench reversible $(ARGS)

clean:
	rm -rf $(VENV) build dist

$(INSTALLED): pyproject.toml CMakeLists.txt $(wildcard csrc/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tapeless needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	$(BIN)/python -m pip install --quiet --no-deps $(PEERS)
	touch $@
