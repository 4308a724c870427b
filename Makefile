# Build output and the lab's programs are cached outside the checkout.
export CARGO_TARGET_DIR ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/capve/target
# What runs in the lab's VMs: modelled or real.
GUESTS ?= modelled
# Whether the lab simulates Proxmox: simulated or real.
PROXMOX ?= simulated
DIST ?= dist
# The commit of the last release.
LAST_RELEASE := eee3111
BIN := $(CARGO_TARGET_DIR)/debug
# The lab's errors explain themselves; a backtrace would bury them.
export RUST_LIB_BACKTRACE ?= 0

# With a target named, the flag leaves build scripts and macros alone.
HOST = $(shell rustc --print host-tuple)
STATIC = RUSTFLAGS=-Ctarget-feature=+crt-static CARGO_BUILD_TARGET=$(HOST)
RELEASED = $(CARGO_TARGET_DIR)/$(HOST)/release

need = @command -v $(1) >/dev/null || { echo "$(1) is missing: $(2)" >&2; exit 1; }

.PHONY: help demo lab lab-down test test-fast test-guests test-upgrade test-release e2e-proxmox bench soak lint generate \
	repository release release-under-test build needs-rust needs-go needs-image

help: ## List the targets
	@sed -n 's/^\([a-z0-9-]*\):.*## /make \1\t/p' Makefile | expand -t 20

demo: needs-go build ## Start the lab and create a cluster in it; GUESTS=real boots its VMs
	@"$(BIN)/capve-lab" demo --guests "$(GUESTS)" --proxmox "$(PROXMOX)"

lab: needs-go build ## Start the lab in the background; PROXMOX=real leaves the simulator out
	@"$(BIN)/capve-lab" up --guests "$(GUESTS)" --proxmox "$(PROXMOX)"

lab-down: ## Stop the lab
	@"$(BIN)/capve-lab" down

test: needs-go build ## Run the tests; TESTS=name picks some
	@"$(BIN)/capve-lab" tools
	cargo test --locked --workspace --tests -- --skip guests:: --skip release:: --skip soak:: --skip upgrade:: $(TESTS)

# The tests in e2e that run in one process. The fault matrices and the random histories take minutes more.
FAST_TESTS := client:: faults:: habits:: moves:: parsers:: pool_tokens:: prepared:: simulator:: site:: snapshots:: teams:: vms::

test-fast: build ## Run the tests that need no lab and no Go; TESTS=name picks some
	cargo test --locked --workspace --lib --bins -- $(TESTS)
	cargo test --locked --workspace --test it -- --skip commands:: --skip kubectl:: --skip matrix:: \
		--skip history:: $(or $(TESTS),$(FAST_TESTS))

test-guests: needs-go build ## Run the tests that boot real guests, as root; TESTS=name picks some
	@"$(BIN)/capve-lab" tools --guests real
	unshare --net cargo test --frozen --workspace --test it -- --ignored --test-threads 1 guests::$(TESTS)

# The release has its own target directory, as its crates have the same names and versions as the checkout's.
test-upgrade: needs-go needs-rust ## Run the last release's manager and then this one on the same objects
	mkdir -p "$(CARGO_TARGET_DIR)/tmp/released"
	git archive $(LAST_RELEASE) | tar -x -C "$(CARGO_TARGET_DIR)/tmp/released"
	cargo install --locked --debug --force --path "$(CARGO_TARGET_DIR)/tmp/released/crates/capve" \
		--root "$(CARGO_TARGET_DIR)/tmp/released" --target-dir "$(CARGO_TARGET_DIR)/$(LAST_RELEASE)"
	$(MAKE) build
	@"$(BIN)/capve-lab" tools
	cargo test --locked --workspace --test it -- --ignored upgrade::

bench: needs-rust needs-go ## Measure a release build against the simulator; CASES=local,rest picks some
	$(STATIC) cargo build --locked --release --package capve --package capve-e2e
	@"$(RELEASED)/capve-lab" bench $(CASES)

soak: build ## Play random histories of faults; SEEDS=0..10000 picks them
	CAPVE_SEEDS=$(or $(SEEDS),0..10000) cargo test --locked --workspace --test it -- --ignored --nocapture soak::

test-release: needs-go build release-under-test ## Build a release and `cargo install` the command, and test both
	$(call need,helm,install it from https://helm.sh)
	cargo test --locked --workspace --test it -- --ignored release::

# The install shares the release's build.
release-under-test: needs-rust
	$(MAKE) release IMAGE=registry.example/capve:test DIST="$(CARGO_TARGET_DIR)/tmp/dist"
	$(STATIC) cargo install --locked --force --path crates/capve --root "$(CARGO_TARGET_DIR)/tmp/installed"

e2e-proxmox: needs-go build ## Create, scale, roll and delete a cluster on your own Proxmox
	@"$(BIN)/capve-lab" e2e-proxmox

lint: needs-rust ## Run rustfmt, clippy, cargo-deny, shellcheck and actionlint
	$(call need,cargo-deny,install it with `cargo install --locked cargo-deny`)
	$(call need,actionlint,install it with `go install github.com/rhysd/actionlint/cmd/actionlint@latest`)
	$(call need,shellcheck,install it with your package manager)
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	cargo deny --locked check bans licenses sources
	actionlint
	shellcheck .ci/run $$(git ls-files '*.sh')

generate: build ## Rewrite the CRDs, their reference and the cluster templates from their sources
	@"$(BIN)/capve-manifests" generate

repository: needs-rust needs-image ## Write only the clusterctl repository and the chart, for the image IMAGE
	cargo run --locked --package capve-manifests -- release --image "$(IMAGE)" --out "$(DIST)"

release: needs-rust needs-image ## Write the repository, the chart, the program and its image IMAGE to dist/
	$(STATIC) cargo build --locked --release --package capve --package capve-manifests
	"$(RELEASED)/capve-manifests" release --image "$(IMAGE)" --out "$(DIST)" --program "$(RELEASED)/capve"

# With the tests, so that both share one build of every dependency.
build: needs-rust ## Build every program, for debugging
	cargo build --locked --workspace --bins --test it

needs-rust:
	$(call need,cargo,install Rust 1.95 or later from https://rustup.rs)
	$(call need,cc,install a C compiler such as gcc or clang)

needs-go:
	$(call need,go,install Go 1.26 or later from https://go.dev/dl)

needs-image:
	$(if $(IMAGE),,$(error name the image, as in IMAGE=registry.example/capve:v0.1.0))
