name: Slow tests

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions: {}

jobs:
  nox:
    name: ${{ matrix.tests }}
    # Some folders fetch more torches than a hosted runner guarantees room for (see CONTRIBUTING.md).
    runs-on: ${{ vars.LARGE_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 240
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        tests:
          - integration/audit
          - integration/build
          - integration/cli
          - integration/index
          - integration/install
          - integration/packages
          - integration/publish
          - integration/run
          - integration/toolchain
          - integration/upstream
          - integration/test_diffadam_suite.py
          - integration/test_tutorial.py
          - integration/test_workflows.py
          - unit/publish
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
      - run: pip install nox
      - run: nox -s tests-slow -- "tests/$TESTS"
        env:
          TESTS: ${{ matrix.tests }}

  compare:
    name: ${{ matrix.session }}
    runs-on: ${{ vars.LARGE_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 240
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        session: [tests-kernels, tests-differential]
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
      - run: pip install nox
      - run: nox -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
