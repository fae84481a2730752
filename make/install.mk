# SPDX-License-Identifier: MIT OR Apache-2.0

PREFIX ?= /usr/local

.PHONY: model install uninstall deb test-install

# For an installed "hypertrace vm" that came without it.
model:
	$(CARGO) build $(cargo-flags) -p hypertrace-model
	@install -CD -t build/lib build/cargo/release/libhypertrace_model.so

# Under sudo there is seldom a cargo, so this builds only if nothing has been built.
install: $(if $(wildcard build/bin/hypertrace),,tools) ## Install the tools; honours PREFIX and DESTDIR
	packaging/install "$(DESTDIR)" "$(PREFIX)"

uninstall: ## Remove what "make install" installed
	packaging/install --remove "$(DESTDIR)" "$(PREFIX)"

deb: tools ## Build the tools package and the DKMS package in build/deb/
	@scripts/install-packages dpkg-dev
	packaging/build-debs

test-install: all deb ## Try the packages in a clean system, and "cargo install" (10 minutes)
	packaging/test-debs
	packaging/test-cargo
