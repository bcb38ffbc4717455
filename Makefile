export PATH := $(CURDIR)/.cache/tools/bin:$(PATH):$(HOME)/.cargo/bin
PYTHON ?= python3
SCRIPTS = $(shell grep -rlE '^.!/bin/bash|^. shellcheck shell' .ci scripts e2e --exclude-dir=__pycache__) python/kubectl-tranche

.PHONY: help demo test gpu-test bench chaos fuzz lint dist push crds
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile

demo: ## Show pods sharing cards on a local cluster, then clean up
	@e2e/demo

test: lint dist ## Run the linters and every test that needs no GPU
	cargo test --locked --release --workspace --quiet
	BUILD=0 e2e/demo >/dev/null
	scripts/as-root pytest

gpu-test: ## Check limits and the allocator on this machine's GPU, with the frameworks of PYTHON
	@scripts/setup cluster
	scripts/dist
	scripts/as-root env PYTHONPATH=e2e $(PYTHON) -u -m gpu $(CHECKS)

bench: ## Measure placement at scale, and what the agent costs a node with 100 pools
	@scripts/setup cluster
	scripts/dist
	cargo bench --locked --workspace --quiet --bench decisions
	scripts/as-root env PYTHONPATH=e2e $(PYTHON) -u -m benchmarks.placement
	scripts/as-root env PYTHONPATH=e2e $(PYTHON) -u -m benchmarks.agent

chaos: ## Run PODS pods (1000) through the local cluster while its parts are killed at random, from SEED
	@scripts/setup cluster
	scripts/dist
	scripts/as-root env PYTHONPATH=e2e $(PYTHON) -u -m chaos $(if $(PODS),--pods $(PODS)) $(if $(SEED),--seed $(SEED))

fuzz: ## Fuzz the ioctl decoder and the ledger reader, for SECONDS each
	@scripts/setup build
	e2e/fuzz/run $(SECONDS)

lint: ## Run the linters
	@scripts/setup test
	cargo fmt --all --check
	cargo clippy --locked --release --workspace --all-targets --all-features --quiet -- -D warnings
	shellcheck -x $(SCRIPTS)
	ruff check --quiet && ruff format --check --quiet
	actionlint .github/workflows/*.yml
	mypy --no-error-summary
	helm lint --quiet --strict --kube-version 1.34.0 charts/tranche

dist: ## Build the image, the chart, the wheel, bin/ and lib/ into dist/
	@scripts/setup build
	scripts/dist

push: dist ## Upload the image and the chart: make push REGISTRY=registry.example.com/team
	@scripts/push

crds: ## Write crds/ from the types in api/
	WRITE_CRDS=1 cargo test --locked --release --workspace --quiet --test crds
