name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # the tests run each release against the present code
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # With it, the tests of deploy/ get Helm and a Kubernetes API server.
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
