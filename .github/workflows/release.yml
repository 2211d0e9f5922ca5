name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install the tools
        run: |
          sudo apt-get update
          sudo apt-get install -y gcc-aarch64-linux-gnu libc6-dev-arm64-cross
          rustup default 1.95
          rustup target add aarch64-unknown-linux-gnu
          pip install cargo-zigbuild==0.24.0 ziglang==0.15.2 wheel==0.48.0
      - name: Make the packages
        run: |
          packaging/release --tag "$GITHUB_REF_NAME"
          helm package deploy/helm/braid --destination dist
      - name: Publish them
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --notes-file dist/NOTES.md dist/*.{whl,deb,tar.gz,tgz} dist/SHA256SUMS
