# SPDX-License-Identifier: MIT OR Apache-2.0

.PHONY: libafl-example

libafl-example: ## Build build/bin/libafl-example, a fuzzer for uninstrumented libraries
	$(CARGO) build --release --manifest-path tools/fuzz/examples/libafl/Cargo.toml \
		--target-dir build/cargo-libafl
	@install -CD -t build/bin build/cargo-libafl/release/libafl-example
