# Build output and the lab's programs are cached outside the checkout.
export CARGO_TARGET_DIR ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/capve/target
BIN := $(CARGO_TARGET_DIR)/debug
# The lab's errors explain themselves; a backtrace would bury them.
export RUST_LIB_BACKTRACE ?= 0

need = @command -v $(1) >/dev/null || { echo "$(1) is missing: $(2)" >&2; exit 1; }

.PHONY: help demo lab lab-down test lint generate repository build needs-rust needs-go

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /make \1\t/p' Makefile | expand -t 20

demo: needs-go build ## Start the lab and create a cluster in it
	@"$(BIN)/capve-lab" demo

lab: needs-go build ## Start the lab in the background
	@"$(BIN)/capve-lab" up

lab-down: ## Stop the lab
	@"$(BIN)/capve-lab" down

test: needs-go build ## Run the tests; TESTS=name picks some
	@"$(BIN)/capve-lab" tools
	cargo test --locked --workspace --lib --test it -- $(TESTS)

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
