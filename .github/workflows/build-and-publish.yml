# Builds each cell that the destination lacks, tests the CUDA ones on a GPU, and publishes once.
# docs/github-actions.md shows how another repository calls it.
name: Build and publish

on:
  workflow_call:
    inputs:
      torchkiln:
        description: Where pip gets torchkiln, such as git+https://github.com/OWNER/torchkiln@TAG
        type: string
        required: true
      recipes:
        description: Recipes, separated by spaces. Empty means the repository's own.
        type: string
        default: ""
      destination:
        description: github:OWNER/REPO, s3://BUCKET/PREFIX or git+URL#BRANCH. Empty means this repository's gh-pages branch.
        type: string
        default: ""
      gpu-runner:
        description: The label of a runner with a GPU. Without one, CUDA builds need allow-untested.
        type: string
        default: ""
      arm-gpu-runner:
        description: The same for CUDA builds for linux-aarch64, which only an Arm machine can pass.
        type: string
        default: ""
      allow-untested:
        description: Publish CUDA builds that met no GPU. The pages then say so.
        type: boolean
        default: false
      build-runner:
        description: The label of the runners that compile.
        type: string
        default: ubuntu-24.04
      builder:
        description: What builds the wheels, as for `torchkiln build --builder`.
        type: string
        default: auto
      no-substitutions:
        description: Fail a cell whose exact torch or compiler cannot be had.
        type: boolean
        default: false
      settings:
        description: Environment variables for every job, one NAME=VALUE a line, such as TORCHKILN_IMAGE or MAX_JOBS.
        type: string
        default: ""
      shards:
        description: The most build jobs, up to 256.
        type: number
        default: 64
      parts:
        description: Spread the compiles of each build job over this many jobs first. Needs the secret ccache-remote.
        type: number
        default: 1
      attest:
        description: Attest the files' provenance. The caller must also grant id-token and attestations write.
        type: boolean
        default: false
      pypi-torch:
        description: A torch release, such as 2.11, whose wheels and sdist are left in the artifact `pypi`.
        type: string
        default: ""
      s3-endpoint:
        description: The URL of an S3 server other than Amazon's.
        type: string
        default: ""
      s3-region:
        description: The bucket's region.
        type: string
        default: us-east-1
    outputs:
      pypi:
        description: Whether the run left the artifact `pypi`, for the caller to upload.
        value: ${{ jobs.pypi.outputs.written }}
    secrets:
      git-token:
        description: Pushes to the destination in place of the workflow's own token.
        required: false
      s3-access-key-id:
        description: For an S3 destination.
        required: false
      s3-secret-access-key:
        description: For an S3 destination.
        required: false
      settings:
        description: Like the input, for values that hold a password. The publish job does not get them.
        required: false
      ccache-remote:
        description: ccache's remote storage, which the build jobs share.
        required: false

# Each job states its permissions, except `attest`. A default here would take the caller's away from it.
env:
  KILN: ${{ inputs.torchkiln }}
  RECIPES: ${{ inputs.recipes }}
  DESTINATION: ${{ inputs.destination || format('git+{0}/{1}.git#gh-pages', github.server_url, github.repository) }}
  AWS_ENDPOINT_URL: ${{ inputs.s3-endpoint }}
  AWS_DEFAULT_REGION: ${{ inputs.s3-region }}

jobs:
  plan:
    name: List the cells
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: read
    outputs:
      shards: ${{ steps.matrix.outputs.shards }}
      cuda: ${{ steps.matrix.outputs.cuda }}
      arm-cuda: ${{ steps.matrix.outputs.arm-cuda }}
      bench: ${{ steps.matrix.outputs.bench }}
      parts: ${{ steps.matrix.outputs.parts }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          submodules: recursive
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
      - name: Apply the settings
        run: printf '%s\n' "$HOSTED" "$SETTINGS" "$SECRET_SETTINGS" >>"$GITHUB_ENV"
        env:
          # A hosted runner reaches every host, so one that does not answer is an outage, not a firewall.
          HOSTED: ${{ runner.environment == 'github-hosted' && 'TORCHKILN_REGISTRIES_ONLY=0' || '' }}
          SETTINGS: ${{ inputs.settings }}
          SECRET_SETTINGS: ${{ secrets.settings }}
      - run: pip install "$KILN" boto3
      - id: matrix
        run: |
          # shellcheck disable=SC2086 # RECIPES is a list
          torchkiln matrix $RECIPES --json --shards "$SHARDS" --parts "$PARTS" --skip-published "$DESTINATION" --github-output "$GITHUB_OUTPUT"
        env:
          SHARDS: ${{ inputs.shards }}
          PARTS: ${{ inputs.parts }}
          TORCHKILN_CCACHE_REMOTE: ${{ secrets.ccache-remote }}
          AWS_ACCESS_KEY_ID: ${{ secrets.s3-access-key-id }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.s3-secret-access-key }}
          GH_TOKEN: ${{ secrets.git-token || github.token }}
          GIT_CONFIG_COUNT: "1"
          GIT_CONFIG_KEY_0: credential.${{ github.server_url }}.helper
          GIT_CONFIG_VALUE_0: "!gh auth git-credential"

  parts:
    name: Compile part ${{ matrix.part }} of shard ${{ matrix.shard.index }}
    needs: plan
    if: needs.plan.outputs.shards != '[]' && inputs.parts > 1
    runs-on: ${{ inputs.build-runner }}
    timeout-minutes: 360
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        shard: ${{ fromJSON(needs.plan.outputs.shards) }}
        part: ${{ fromJSON(needs.plan.outputs.parts) }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          submodules: recursive
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
      - name: Apply the settings
        run: printf '%s\n' "$HOSTED" "$SETTINGS" "$SECRET_SETTINGS" >>"$GITHUB_ENV"
        env:
          HOSTED: ${{ runner.environment == 'github-hosted' && 'TORCHKILN_REGISTRIES_ONLY=0' || '' }}
          SETTINGS: ${{ inputs.settings }}
          SECRET_SETTINGS: ${{ secrets.settings }}
      - run: pip install --force-reinstall "$KILN"
      - run: |
          # shellcheck disable=SC2086 # RECIPES is a list
          torchkiln build $RECIPES --cell "$CELLS" --part "$PART" --builder "$BUILDER" ${NO_SUBSTITUTIONS:+--no-substitutions} ${PRUNE_TO:+--prune-to="$PRUNE_TO"}
        env:
          PART: ${{ matrix.part }}/${{ inputs.parts }}
          BUILDER: ${{ inputs.builder }}
          NO_SUBSTITUTIONS: ${{ inputs.no-substitutions && 'yes' || '' }}
          PRUNE_TO: ${{ runner.environment == 'github-hosted' && '2GB' || '' }}
          CELLS: ${{ join(matrix.shard.cells, ',') }}
          TORCHKILN_CCACHE_REMOTE: ${{ secrets.ccache-remote }}

  build:
    name: Build shard ${{ matrix.shard.index }}
    needs: [plan, parts]
    # What a failed part left undone is compiled here.
    if: ${{ !cancelled() && needs.plan.result == 'success' && needs.plan.outputs.shards != '[]' }}
    runs-on: ${{ inputs.build-runner }}
    timeout-minutes: 360
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        shard: ${{ fromJSON(needs.plan.outputs.shards) }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          submodules: recursive
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
      - name: Apply the settings
        run: printf '%s\n' "$HOSTED" "$SETTINGS" "$SECRET_SETTINGS" >>"$GITHUB_ENV"
        env:
          HOSTED: ${{ runner.environment == 'github-hosted' && 'TORCHKILN_REGISTRIES_ONLY=0' || '' }}
          SETTINGS: ${{ inputs.settings }}
          SECRET_SETTINGS: ${{ secrets.settings }}
      - uses: actions/cache@cdf6c1fa76f9f475f3d7449005a359c84ca0f306 # v5.0.3
        with:
          path: ~/.cache/torchkiln/ccache
          key: ccache-${{ matrix.shard.cells[0] }}-${{ github.sha }}
          restore-keys: ccache-${{ matrix.shard.cells[0] }}-
      - run: pip install --force-reinstall "$KILN"
      - run: |
          # shellcheck disable=SC2086 # RECIPES is a list
          torchkiln build $RECIPES --cell "$CELLS" --builder "$BUILDER" ${NO_SUBSTITUTIONS:+--no-substitutions} ${PRUNE_TO:+--prune-to="$PRUNE_TO"}
        env:
          BUILDER: ${{ inputs.builder }}
          NO_SUBSTITUTIONS: ${{ inputs.no-substitutions && 'yes' || '' }}
          # A hosted runner has room for one torch. Your own runner keeps its cache.
          PRUNE_TO: ${{ runner.environment == 'github-hosted' && '2GB' || '' }}
          CELLS: ${{ join(matrix.shard.cells, ',') }}
          TORCHKILN_CCACHE_REMOTE: ${{ secrets.ccache-remote }}
      # `publish` asks for test.command, which `build` leaves out where the recipe has a smoke-command.
      - run: |
          # shellcheck disable=SC2086 # RECIPES is a list
          torchkiln test $RECIPES --cell "$CELLS" ${PRUNE_TO:+--prune-to="$PRUNE_TO"}
        env:
          PRUNE_TO: ${{ runner.environment == 'github-hosted' && '2GB' || '' }}
          CELLS: ${{ join(matrix.shard.cells, ',') }}
          CUDA_VISIBLE_DEVICES: "" # the GPU's levels are another job's
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: dist-${{ matrix.shard.index }}
          path: dist
          if-no-files-found: error
          overwrite: true
          retention-days: 7

  # One job a platform, since the speed gate compares all variants on one device.
  gpu:
    name: Test on a GPU (${{ matrix.platform }})
    needs: [plan, build]
    if: >-
      !cancelled() && needs.build.result == 'success'
      && (inputs.gpu-runner != '' && needs.plan.outputs.cuda == 'true'
      || inputs.arm-gpu-runner != '' && needs.plan.outputs.arm-cuda == 'true')
    strategy:
      fail-fast: false
      matrix:
        platform: [linux-64, linux-aarch64]
        exclude:
          - platform: ${{ (inputs.gpu-runner == '' || needs.plan.outputs.cuda != 'true') && 'linux-64' || 'none' }}
          - platform: ${{ (inputs.arm-gpu-runner == '' || needs.plan.outputs.arm-cuda != 'true') && 'linux-aarch64' || 'none' }}
    runs-on: ${{ matrix.platform == 'linux-64' && inputs.gpu-runner || inputs.arm-gpu-runner }}
    timeout-minutes: 360
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          submodules: recursive
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
      - name: Apply the settings
        run: printf '%s\n' "$HOSTED" "$SETTINGS" "$SECRET_SETTINGS" >>"$GITHUB_ENV"
        env:
          HOSTED: ${{ runner.environment == 'github-hosted' && 'TORCHKILN_REGISTRIES_ONLY=0' || '' }}
          SETTINGS: ${{ inputs.settings }}
          SECRET_SETTINGS: ${{ secrets.settings }}
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: dist-*
          path: ${{ runner.temp }}/shards
      - run: pip install --force-reinstall "$KILN"
      - run: torchkiln index --add "$RUNNER_TEMP/shards"
      - run: |
          # shellcheck disable=SC2086 # RECIPES is a list
          torchkiln test $RECIPES --platform "$PLATFORM" --require-gpu
        env:
          PLATFORM: ${{ matrix.platform }}
      - if: needs.plan.outputs.bench == 'true'
        run: |
          # shellcheck disable=SC2086 # RECIPES is a list
          torchkiln bench $RECIPES --platform "$PLATFORM"
        env:
          PLATFORM: ${{ matrix.platform }}
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: tested-${{ matrix.platform }}
          path: dist
          if-no-files-found: error
          overwrite: true
          retention-days: 7

  # It has the caller's permissions. Asking for its own would fail every caller that does not grant them.
  # It comes first, since a later run skips what is published, and could not make up for a failure here.
  attest:
    name: Attest the provenance
    needs: [build, gpu]
    if: ${{ inputs.attest && !cancelled() && needs.build.result == 'success' && contains(fromJSON('["success", "skipped"]'), needs.gpu.result) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: ${{ needs.gpu.result == 'success' && 'tested-*' || 'dist-*' }}
          path: ${{ runner.temp }}/shards
      - uses: actions/attest@1e69f48acb82d1966a394da916b4c1698aa569d6 # v4.2.2
        with:
          subject-path: |
            ${{ runner.temp }}/shards/**/*.whl
            ${{ runner.temp }}/shards/**/*.conda

  publish:
    name: Publish
    needs: [build, gpu, attest]
    if: >-
      !cancelled() && needs.build.result == 'success'
      && contains(fromJSON('["success", "skipped"]'), needs.gpu.result)
      && contains(fromJSON('["success", "skipped"]'), needs.attest.result)
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    permissions:
      contents: write # to push the destination's branch, and to make releases
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          submodules: recursive # `publish` compares the tests with those that passed
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
      - name: Apply the settings
        run: printf '%s\n' "$SETTINGS" >>"$GITHUB_ENV"
        env:
          SETTINGS: ${{ inputs.settings }}
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: ${{ needs.gpu.result == 'success' && 'tested-*' || 'dist-*' }}
          path: ${{ runner.temp }}/shards
      - run: pip install "$KILN" boto3
      - run: torchkiln index --add "$RUNNER_TEMP/shards"
      - run: torchkiln publish "$DESTINATION" ${ALLOW_UNTESTED:+--allow-untested}
        env:
          ALLOW_UNTESTED: ${{ inputs.allow-untested && 'yes' || '' }}
          AWS_ACCESS_KEY_ID: ${{ secrets.s3-access-key-id }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.s3-secret-access-key }}
          GH_TOKEN: ${{ secrets.git-token || github.token }}
          GIT_CONFIG_COUNT: "1"
          GIT_CONFIG_KEY_0: credential.${{ github.server_url }}.helper
          GIT_CONFIG_VALUE_0: "!gh auth git-credential"

  # A push with the workflow's own token starts no Pages build. This job names no permissions, and so has the
  # caller's: GitHub refuses the whole call if a job asks for one that the caller does not grant.
  pages:
    name: Ask GitHub Pages to serve it
    needs: publish
    if: >-
      !cancelled() && needs.publish.result == 'success'
      && (inputs.destination == '' || contains(inputs.destination, github.repository))
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - id: request
        continue-on-error: true # before the first release there is no branch for Pages to serve
        run: gh api --method POST "repos/$GITHUB_REPOSITORY/pages/builds"
        env:
          GH_TOKEN: ${{ github.token }}
      - if: steps.request.outcome == 'failure'
        run: |
          printf '%s\n' '::warning::The site may be out of date. Have Pages serve the branch, and grant this workflow "pages: write".'

  # PyPI does not accept a reusable workflow as a trusted publisher, so the caller's own job uploads these.
  pypi:
    name: Write the files for PyPI
    needs: [gpu, publish]
    if: ${{ inputs.pypi-torch != '' && !cancelled() && needs.publish.result == 'success' }}
    runs-on: ${{ inputs.build-runner }}
    timeout-minutes: 60
    permissions:
      contents: read
    outputs:
      written: ${{ steps.upload.outcome == 'success' }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          submodules: recursive
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
      - name: Apply the settings
        run: printf '%s\n' "$HOSTED" "$SETTINGS" "$SECRET_SETTINGS" >>"$GITHUB_ENV"
        env:
          HOSTED: ${{ runner.environment == 'github-hosted' && 'TORCHKILN_REGISTRIES_ONLY=0' || '' }}
          SETTINGS: ${{ inputs.settings }}
          SECRET_SETTINGS: ${{ secrets.settings }}
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: ${{ needs.gpu.result == 'success' && 'tested-*' || 'dist-*' }}
          path: ${{ runner.temp }}/shards
      - run: pip install --force-reinstall "$KILN"
      - run: torchkiln index --add "$RUNNER_TEMP/shards"
      - run: |
          # shellcheck disable=SC2086 # RECIPES is a list
          torchkiln pypi "$RUNNER_TEMP/pypi" $RECIPES --torch "$TORCH" ${ALLOW_UNTESTED:+--allow-untested}
        env:
          TORCH: ${{ inputs.pypi-torch }}
          ALLOW_UNTESTED: ${{ inputs.allow-untested && 'yes' || '' }}
      - id: upload
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: pypi
          path: ${{ runner.temp }}/pypi
          if-no-files-found: error
          overwrite: true
          retention-days: 7
