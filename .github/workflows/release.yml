# A tag such as v0.1.0 is tested, and then published.
#
# Set the repository's variable REGISTRY to HOST/PATH. Without the secrets REGISTRY_USER and
# REGISTRY_PASSWORD, the workflow's own token logs in to it.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write
  packages: write

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          # The upgrade test builds the first release.
          fetch-depth: 0

      - name: Check the tag and the settings
        run: |
          grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml || { echo "Cargo.toml has another version"; exit 1; }
          test -n "$REGISTRY" || { echo "set the variable REGISTRY"; exit 1; }

      - name: Test
        run: make test test-full

      - name: Upload the image and the chart
        env:
          LOGIN: ${{ secrets.REGISTRY_USER || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          .cache/tools/bin/crane auth login "${REGISTRY%%/*}" --username "$LOGIN" --password-stdin <<<"$PASSWORD"
          scripts/push >"$RUNNER_TEMP/install"

      - name: Publish the files
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          cd dist
          cp bin/tranche tranche-linux-x86_64
          sha256sum tranche[-_]* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" tranche[-_]* SHA256SUMS --verify-tag --generate-notes \
            --notes "Install with \`$(cat "$RUNNER_TEMP/install")\`"
