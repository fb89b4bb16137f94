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

  manual:
    name: Publish the manual
    needs: release # whose first run refuses a branch that already has pages
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write # to push the gh-pages branch
      pages: write # to have that branch served
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: true # for that push
          fetch-depth: 0 # with gh-pages, which also holds the index
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
      - run: pip install nox
      - run: nox -s docs docs-publish
        env:
          GIT_COMMITTER_NAME: github-actions[bot]
          GIT_COMMITTER_EMAIL: github-actions[bot]@users.noreply.github.com
      # A push with this token starts no build of the site.
      - continue-on-error: true # until Pages is turned on
        run: gh api --method POST "repos/$GITHUB_REPOSITORY/pages/builds"
        env:
          GH_TOKEN: ${{ github.token }}
