# SPDX-License-Identifier: MIT OR Apache-2.0
.PHONY: bench bench-host bench-edges

bench: bench-host bench-edges ## Measure everything beside its peers, and print the tables

bench-host: all
	@scripts/install-packages @scripts/test-packages
	@$(CARGO) bench --quiet --profile release --locked --manifest-path tools/Cargo.toml -p hypertrace --bench host

bench-edges: all
	@printf '\nEdge coverage\tOurs\tlibipt\tTimes faster\n' | expand -t 44,56,68
	@$(CARGO) bench --quiet --profile release --locked --manifest-path tools/Cargo.toml -p hypertrace-fuzz --bench edges \
		>build/bench-edges.txt
	@expand -t 44,56,68 build/bench-edges.txt
