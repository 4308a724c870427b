name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.part }}
    strategy:
      fail-fast: false
      matrix:
        part: [fast, lab, guests, release]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version-file: e2e/tools/go.mod
          cache: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: linters
          create-args: actionlint cargo-deny kubernetes-helm
      - run: rustup toolchain install 1.95 --component clippy,rustfmt && rustup default 1.95
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            ~/.cache/capve
          key: ${{ matrix.part }}-${{ hashFiles('Cargo.lock', 'e2e/tools/**/go.sum', 'e2e/scripts/**') }}
          restore-keys: ${{ matrix.part }}-
      # Real guests need root, for their image and their network namespace.
      - run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" .ci/run ${{ matrix.part }}
        shell: bash -el {0}
      # The cache is saved without root.
      - run: sudo chown -R "$USER" ~/.cargo ~/.cache/capve
