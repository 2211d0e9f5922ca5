name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  release:
    needs: ci
    permissions:
      contents: write
      packages: write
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
          sudo apt-get install -y buildah gcc-aarch64-linux-gnu libc6-dev-arm64-cross
          rustup default 1.95
          rustup target add aarch64-unknown-linux-gnu
          pip install cargo-zigbuild==0.24.0 ziglang==0.15.2 wheel==0.48.0
      - name: Make the packages
        run: packaging/release --tag "$GITHUB_REF_NAME"
      - name: Publish the image and the chart
        env:
          TOKEN: ${{ github.token }}
        run: |
          buildah login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          packaging/publish "ghcr.io/$GITHUB_REPOSITORY"
      - name: Publish the packages
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --notes-file dist/NOTES.md dist/*.{whl,deb,tar.gz,tgz} dist/SHA256SUMS
