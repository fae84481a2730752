# SPDX-License-Identifier: MIT OR Apache-2.0
.PHONY: selftests selftests-programs debug-kernel test-selftests stress patch test-patch

selftests-out := $(HYPERTRACE_BUILD)/selftests
selftests-libs := $(HYPERTRACE_CACHE)/root/usr/lib/x86_64-linux-gnu

# $(call clients,KERNEL,FOLDER,OPTIONS): builds the client modules against that kernel's driver.
clients = mkdir -p $(2) && $(in-root) make -s -C $(HYPERTRACE_CACHE)/kernels/$(1)/build \
	M=$(CURDIR)/selftests/client MO=$(2) KCPPFLAGS=-I$(selftests-out)/include \
	KBUILD_EXTRA_SYMBOLS=$(HYPERTRACE_BUILD)/$(1)/Module.symvers $(3) modules

# The programs use the Debian root's loader and libipt, so that they run on any host.
selftests-programs: bootstrap
	@install -CD -m644 -t $(selftests-out)/include/linux uapi/hypertrace.h include/hypertrace_kernel.h
	@install -C -t $(selftests-out) selftests/run
	$(in-root) make -s -j$$(nproc) -C selftests OUTPUT=$(selftests-out) \
		SELFTESTS=$(HYPERTRACE_CACHE)/linux/tools/testing/selftests \
		KHDR_INCLUDES=-I$(selftests-out)/include USERCFLAGS=-Werror \
		UAPI_HEADER=$(selftests-out)/include/linux/hypertrace.h \
		USERLDFLAGS=-Wl,-rpath=$(selftests-libs),-I$(selftests-libs)/ld-linux-x86-64.so.2

selftests: selftests-programs module ## Build the kselftests in build/selftests
	$(call clients,stock,$(selftests-out)/client)

debug-kernel: selftests-programs ## Build the kernel with sanitizers, and the modules for it
	@scripts/debug-kernel
	$(call kbuild,debug,LLVM=1)
	$(call clients,debug,$(HYPERTRACE_BUILD)/debug/client,LLVM=1)

test-selftests: tools selftests debug-kernel ## Run the kselftests on each kernel and processor
	@scripts/run-selftests $(GUESTS)

stress: tools selftests debug-kernel ## Run the long tests: 72 CPUs, a million operations
	@scripts/run-selftests stress

patch: bootstrap ## Write the patches that add the driver to Linux, in build/patch
	@scripts/make-patch

test-patch: tools patch debug-kernel ## Build and boot the patched kernel, with a module and built in
	@scripts/test-patch
