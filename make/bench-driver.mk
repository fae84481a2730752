# SPDX-License-Identifier: MIT OR Apache-2.0
.PHONY: bench bench-driver

bench: bench-driver

bench-driver: all
	@scripts/install-packages @scripts/test-packages
	@$(CARGO) bench --quiet --profile release --locked --manifest-path tools/Cargo.toml -p hypertrace-model --bench cost
