# SPDX-License-Identifier: MIT OR Apache-2.0
.PHONY: bench bench-host bench-edges

bench: bench-host bench-edges ## Measure everything beside its peers, and print the tables

bench-host: all
	@scripts/install-packages @scripts/test-packages libc6-dbg nodejs python3-dbg
	@$(CARGO) bench --quiet --profile release --locked --manifest-path tools/Cargo.toml -p hypertrace --bench host

bench-edges: all
	@$(CARGO) bench --quiet --profile release --locked --manifest-path tools/Cargo.toml -p hypertrace-fuzz --bench edges
