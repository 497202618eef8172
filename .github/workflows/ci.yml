name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  native:
    name: Test and build on ${{ matrix.system }}
    strategy:
      fail-fast: false
      matrix:
        # The oldest Ubuntu, so that the archive needs no newer glibc than most have.
        system: [ubuntu-22.04, ubuntu-22.04-arm, windows-latest, macos-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install Rust
        run: |
          rustup toolchain install 1.95.0 --profile minimal --component clippy --no-self-update
          rustup default 1.95.0
      - run: cargo clippy --locked --all-targets -- -D warnings
      - run: cargo test --locked --no-fail-fast
      - name: Build the archive and the wheel
        run: |
          python -m pip install maturin==1.17.3
          python scripts/release.py --wheel
          python -m pip install --no-index target/dist/*.whl
      - name: Answer with a trained model, from the wheel
        working-directory: ${{ runner.temp }}
        run: siskin run granite "What is the capital of France?" --device cpu --max-tokens 12 --seed 1 </dev/null | grep Paris
      - name: Serve it
        run: |
          siskin serve --device cpu &
          curl --fail --retry 60 --retry-delay 2 --retry-connrefused http://127.0.0.1:8080/v1/completions \
            --data '{"model": "granite", "prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}' | grep Paris
          siskin stop --server
      - uses: actions/upload-artifact@v4
        with:
          name: siskin-${{ matrix.system }}
          path: target/dist/

  everything:
    name: Lint, browser, clients and trained models
    runs-on: ubuntu-latest
    container: rust:1.95-trixie
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: 22
      - run: .ci/run

  release:
    name: Attach the archives and the wheels to the tag's release
    if: github.ref_type == 'tag'
    needs: [native, everything]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - name: Check that the tag is the version that was built
        run: ls dist/siskin-"${GITHUB_REF_NAME#v}"-*
      - run: |
          gh release view "$GITHUB_REF_NAME" >/dev/null 2>&1 ||
            gh release create "$GITHUB_REF_NAME" --verify-tag --notes "See CHANGELOG.md."
          gh release upload "$GITHUB_REF_NAME" dist/* --clobber
