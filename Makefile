# Build output and the lab's programs are cached outside the checkout.
export CARGO_TARGET_DIR ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/capve/target
# What runs in the lab's VMs: modelled or real.
GUESTS ?= modelled
BIN := $(CARGO_TARGET_DIR)/debug
# The lab's errors explain themselves; a backtrace would bury them.
export RUST_LIB_BACKTRACE ?= 0

need = @command -v $(1) >/dev/null || { echo "$(1) is missing: $(2)" >&2; exit 1; }

.PHONY: help demo lab lab-down test test-guests soak lint generate repository build needs-rust needs-go

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /make \1\t/p' Makefile | expand -t 20

demo: needs-go build ## Start the lab and create a cluster in it; GUESTS=real boots its VMs
	@"$(BIN)/capve-lab" demo --guests "$(GUESTS)"

lab: needs-go build ## Start the lab in the background
	$(if $(PROXMOX),$(error the lab always simulates Proxmox; unset PROXMOX))
	@"$(BIN)/capve-lab" up --guests "$(GUESTS)"

lab-down: ## Stop the lab
	@"$(BIN)/capve-lab" down

test: needs-go build ## Run the tests; TESTS=name picks some
	@"$(BIN)/capve-lab" tools
	cargo test --locked --workspace --lib --test it -- --skip guests:: --skip soak:: $(TESTS)

test-guests: needs-go build ## Run the tests that boot real guests, as root; TESTS=name picks some
	@"$(BIN)/capve-lab" tools --guests real
	unshare --net cargo test --frozen --workspace --test it -- --ignored --test-threads 1 guests::$(TESTS)

soak: needs-rust ## Play random histories of faults; SEEDS=0..10000 picks them
	CAPVE_SEEDS=$(or $(SEEDS),0..10000) cargo test --locked --profile soak --workspace --test it -- \
		--ignored --nocapture soak::

lint: needs-rust ## Run rustfmt, clippy and shellcheck
	$(call need,shellcheck,install it with your package manager)
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	shellcheck .ci/run $$(git ls-files '*.sh')

generate: build ## Rewrite the CRDs and cluster templates from their sources
	@"$(BIN)/capve-manifests" generate

repository: build ## Write a clusterctl repository to dist/, for the image IMAGE
	@"$(BIN)/capve-manifests" repository --image "$(IMAGE)"

# With the tests, so that both share one build of every dependency.
build: needs-rust ## Build every program, for debugging
	cargo build --locked --workspace --bins --test it

needs-rust:
	$(call need,cargo,install Rust 1.95 or later from https://rustup.rs)
	$(call need,cc,install a C compiler such as gcc or clang)

needs-go:
	$(call need,go,install Go 1.26 or later from https://go.dev/dl)
