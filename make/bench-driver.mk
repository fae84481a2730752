# SPDX-License-Identifier: MIT OR Apache-2.0
.PHONY: bench bench-driver

bench: bench-driver

bench-driver: all ## Measure the driver beside perf, and the model beside plain QEMU
	@$(CARGO) bench --quiet --locked --manifest-path tools/Cargo.toml -p hypertrace-model --bench cost
