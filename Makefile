# SPDX-License-Identifier: MIT OR Apache-2.0
# "make help" lists the targets. Everything is built in build/; downloads go to the cache.

HYPERTRACE_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/hypertrace
export HYPERTRACE_CACHE
export HYPERTRACE_BUILD := $(CURDIR)/build
export CARGO_TARGET_DIR := $(HYPERTRACE_BUILD)/cargo

CARGO ?= cargo
cargo-flags := --release --locked --manifest-path tools/Cargo.toml
in-root := scripts/in-root

MAKEFLAGS += --no-print-directory
.DEFAULT_GOAL := $(if $(KDIR),own-module,all)
.NOTPARALLEL:
.PHONY: all bootstrap refresh tools module own-module check test test-all test-packages lint docs \
	clean help

all: module tools ## Build the tools, and the module for the guest's kernel

bootstrap:
	@scripts/bootstrap

refresh: ## Move the cache to Debian's current QEMU and kernel, if they work
	@scripts/bootstrap --refresh

tools: ## Build build/bin/hypertrace and the libraries
	@command -v $(CARGO) >/dev/null || { echo "cargo is missing: install Rust with rustup" >&2; exit 1; }
	@scripts/install-packages @scripts/host-packages
	$(CARGO) build $(cargo-flags) --workspace
	@install -CD -t build/bin build/cargo/release/hypertrace
	@install -CD -t build/lib build/cargo/release/libhypertrace_*.so

# $(call kbuild,KERNEL,OPTIONS,FOLDER): builds the module for a cached kernel, by default in its name.
kbuild = mkdir -p build/$(or $(3),$(1)) && $(in-root) make -s -C $(HYPERTRACE_CACHE)/kernels/$(1)/build \
	M=$(CURDIR) MO=$(HYPERTRACE_BUILD)/$(or $(3),$(1)) $(2) modules

module: bootstrap ## Build build/stock/hypertrace_rs.ko; with KDIR=..., for your own kernel
	$(call kbuild,stock)

own-module:
	@scripts/check-kdir "$(KDIR)"
	@mkdir -p build/own
	$(MAKE) -C "$(KDIR)" M=$(CURDIR) MO=$(HYPERTRACE_BUILD)/own modules || \
		{ scripts/explain-build "$(KDIR)"; exit 1; }
	@echo "Built build/own/hypertrace_rs.ko"

test-packages:
	@scripts/install-packages @scripts/host-packages @scripts/test-packages

check: test-packages all ## Run the linters, and the tests that need no guest
	@scripts/run-tests host

test: test-packages all selftests ## Also the kselftests and the tools' tests in guests
	@scripts/run-tests host guest

test-all: test-packages all selftests debug-kernel series patch deb ## Also other kernels, and the packages
	@scripts/run-tests slow guest host

lint: test-packages bootstrap ## Run the linters
	@scripts/lint

docs: bootstrap ## Build the manual in build/manual
	$(in-root) env srctree=$(HYPERTRACE_CACHE)/linux sphinx-build -q -W --keep-going \
		-b html Documentation build/manual

include $(sort $(wildcard make/*.mk))

clean: ## Remove build/, and keep the cache
	rm -rf build

help: ## Show this list
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' $(MAKEFILE_LIST) | expand -t 14
