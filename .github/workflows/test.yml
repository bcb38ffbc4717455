name: test

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - run: make test

      - name: Keep the logs of the clusters of failed tests
        if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: cluster-logs
          path: .cache/logs
          include-hidden-files: true
          if-no-files-found: ignore
