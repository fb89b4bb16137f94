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
      pages: write # to have that branch served
      id-token: write # to sign the attestation
      attestations: write # to store it
    with:
      torchkiln: .
      gpu-runner: ${{ vars.GPU_RUNNER }}
      attest: ${{ !github.event.repository.private }}
      # A torch release, once PyPI knows this workflow as a trusted publisher.
      pypi-torch: ${{ vars.PYPI_TORCH }}

  pypi:
    name: Upload to PyPI
    needs: release
    if: needs.release.outputs.pypi == 'true'
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    environment: pypi
    permissions:
      id-token: write # for trusted publishing
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: pypi
          path: dist
      - uses: pypa/gh-action-pypi-publish@dc37677b2e1c63e2034f94d8a5b11f265b73ba33 # v1.14.2
