name: CI

on:
  push:
    branches: [main]
  pull_request:
  # A new release of JAX can break the tracer without any commit here.
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          # The last one becomes python3.
          python-version: |
            3.13
            3.11
      - run: .ci/run ${{ github.event_name == 'schedule' && '--all' || '' }}
