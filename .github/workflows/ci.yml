name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          # scripts/check-releases builds every released commit.
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup default 1.95
      # The runner's own containerd package conflicts with the distribution's.
      - run: sudo apt-get remove -y containerd.io
      - run: .ci/run
