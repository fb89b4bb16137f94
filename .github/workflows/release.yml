name: Release

on:
  push:
    tags: ["v*"]

permissions: {}

jobs:
  release:
    uses: ./.github/workflows/build-and-publish.yml
    permissions:
      contents: write # to push the gh-pages branch
    with:
      torchkiln: .
      gpu-runner: ${{ vars.GPU_RUNNER }}
