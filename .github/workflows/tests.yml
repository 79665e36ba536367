name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - run: python -m pip install -e ".[test]"
      - run: python -m pytest -n auto -m "simulation or not simulation"

  # R installs itself, gives plain R's cells, and the Python engine agrees. The other tests assume
  # Linux's signals and its full set of R packages.
  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - run: python -m pip install -e ".[test]"
      - run: pybridge-impute setup
      - run: pybridge-impute pool airquality -f "Ozone ~ Temp + Wind" -m 10 --seed 123
      - run: pybridge-impute cross-check airquality mice --seed 1
      - run: pybridge-impute compare airquality --repeats 3 --seed 1
      - run: pybridge-impute explore airquality
      - run: python -m pytest tests/core/test_validation.py tests/core/test_engines.py tests/native/test_stream.py
