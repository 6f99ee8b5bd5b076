name: Wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [csrc/**, CMakeLists.txt, pyproject.toml, .github/workflows/wheels.yml]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        # torch has no builds for Intel's Macs.
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install "cibuildwheel~=4.4" twine
      # Builds, repairs and tries the wheel, as pyproject.toml says.
      - run: python -m cibuildwheel --output-dir dist
      - run: python -m twine check --strict dist/*
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.runner }}
          path: dist/*.whl
          if-no-files-found: error

  source:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install build twine
      # It also builds a wheel from the archive, which shows that the archive is whole.
      - run: python -m build
      - run: python -m twine check --strict dist/*.tar.gz
      - uses: actions/upload-artifact@v6
        with:
          name: source
          path: dist/*.tar.gz
          if-no-files-found: error
