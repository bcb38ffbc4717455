export PATH := $(CURDIR)/.cache/tools/bin:$(PATH):$(HOME)/.cargo/bin
# As in scripts/common.sh: every build shares one of the guard and the allocator.
export TRANCHE_LIBRARIES_TARGET_DIR := $(abspath $(or $(CARGO_TARGET_DIR),target))/libraries
PYTHON ?= python3
WORKERS ?= 2
SCRIPTS = $(shell grep -rlE '^.!/bin/bash|^. shellcheck shell' .ci scripts e2e --exclude-dir=__pycache__) libs/python/kubectl-tranche

.PHONY: help demo check test test-full e2e gpu-test bench chaos fuzz lint dist push crds values
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile

demo: ## Show pods sharing cards on a local cluster, then clean up
	@e2e/demo

check: ## Run the unit and model tests, which need no root
	@scripts/setup build
	cargo fmt --all --check
	cargo test --locked --workspace --quiet

test: export PROFILE = dev
test: lint check ## What CI runs: the linters, and all but the slow tests, on a quick build
	scripts/dist
	scripts/as-root pytest -n $(WORKERS) --dist loadfile -m "not slow"

test-full: ## The rest: the slow tests and the demo on the release build, and the upgrade from 0.1.0
	@scripts/setup test
	scripts/dist
	scripts/first-release
	BUILD=0 e2e/demo >/dev/null
	scripts/as-root pytest -n $(WORKERS) --dist loadfile -m slow

e2e: export PROFILE = dev
e2e: ## Run the tests whose names match K, on a cluster that is kept for the next time
	@test -n "$(K)" || { echo "name a test, as in: make e2e K=test_a_restarted_container" >&2; exit 2; }
	@scripts/setup test
	scripts/dist
	KEEP_CLUSTER=1 scripts/as-root pytest -k "$(K)"

gpu-test: ## Check limits and the allocator on this machine's GPU, with the frameworks of PYTHON
	@scripts/setup cluster
	scripts/dist
	scripts/as-root env PYTHONPATH=e2e $(PYTHON) -u -m gpu $(CHECKS)

bench: ## Measure placement at scale, a queue's writes, and what the agent costs a node with 100 pools
	@scripts/setup cluster
	scripts/dist
	cargo bench --locked --workspace --quiet --bench decisions
	scripts/as-root env PYTHONPATH=e2e $(PYTHON) -u -m benchmarks.draining
	scripts/as-root env PYTHONPATH=e2e $(PYTHON) -u -m benchmarks.agent
	scripts/as-root env PYTHONPATH=e2e $(PYTHON) -u -m benchmarks.placement

chaos: ## Run PODS pods (1000) through the local cluster while its parts are killed at random, from SEED; DELIVERY=dra adds reboots
	@scripts/setup cluster
	scripts/dist
	scripts/as-root env PYTHONPATH=e2e $(PYTHON) -u -m chaos $(if $(PODS),--pods $(PODS)) $(if $(SEED),--seed $(SEED)) $(if $(DELIVERY),--delivery $(DELIVERY))

fuzz: ## Fuzz the ioctl decoder and the ledger reader, for SECONDS each
	@scripts/setup build
	e2e/fuzz/run $(SECONDS)

lint: ## Run the linters
	@scripts/setup test
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features --quiet -- -D warnings
	shellcheck -x $(SCRIPTS)
	ruff check --quiet && ruff format --check --quiet
	actionlint .github/workflows/*.yml
	mypy --no-error-summary
	.cache/conda/bin/python scripts/chart-values --check
	helm lint --quiet --strict --kube-version 1.34.0 charts/tranche

dist: ## Build the image, the chart, the wheel, bin/ and lib/ into dist/
	@scripts/setup build
	scripts/dist

push: dist ## Upload the image and the chart: make push REGISTRY=registry.example.com/team
	@scripts/push

values: ## Write the chart's schema, and docs/values.md, from its values.yaml
	@scripts/setup test
	.cache/conda/bin/python scripts/chart-values

crds: ## Write crds/ from the types in common/api
	WRITE_CRDS=1 cargo test --locked --workspace --quiet --test crds
